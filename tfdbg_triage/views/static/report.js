// Draws the report from the JSON in #data. Dump text only ever goes into text nodes.
"use strict";
(() => {
  const PAGE = 200;
  const PASSES = {
    input: "input data", forward: "forward pass", backward: "backward pass", update: "weight update",
  };
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("data").textContent);
  const ops = data.ops.map((row, index) => {
    const [type, opName, layer, layerClass, pass, health, forward] = row.slice(0, 7).map((id) => data.texts[id]);
    const [slot, bad, stack, operands] = row.slice(7);
    const name = opName && slot ? `${opName}:${slot}` : opName;
    const searchText = `${type} ${name} ${layer} ${layerClass}`.toLowerCase();
    return { type, name, layer, layerClass, pass, health, forward, bad, stack, operands, index, searchText };
  });

  function element(tag, className, ...children) {
    const made = document.createElement(tag);
    if (className) made.className = className;
    made.append(...children.filter(Boolean));
    return made;
  }

  function button(className, onClick, ...children) {
    const made = element("button", className, ...children);
    made.type = "button";
    made.addEventListener("click", onClick);
    return made;
  }

  const healthOf = (op) =>
    element("span", op.bad ? "bad" : "", op.bad ? `✕ ${op.health}` : op.health || "no health record");

  function frameList(frames) {
    return element("ul", "", ...frames.map(([file, line, name, text]) =>
      element("li", "code", `${file}:${line} in ${name}`, text && element("div", "excerpt", text))));
  }

  function showDetail(panel, op, takeFocus) {
    const frames = data.stacks[op.stack].map((index) => data.frames[index]);
    const own = [...new Set(frames.filter((frame) => frame[4]))];
    const library = frames.filter((frame) => !frame[4]);
    const layer = [op.layer, op.layerClass && `(${op.layerClass})`].filter(Boolean).join(" ");
    const about = [layer, PASSES[op.pass], op.forward && `gradient of ${op.forward}`];
    const operands = op.operands.map(([index, inferred]) => {
      const operand = ops[index];
      const open = () => showDetail(panel, operand, true);
      return element("li", "", button("link", open, `${operand.type} ${operand.name}`),
        inferred ? " (inferred): " : ": ", healthOf(operand));
    });
    const title = element("h3", "", `${op.type} `, element("span", "code", op.name));
    title.tabIndex = -1;
    panel.replaceChildren(...[
      title,
      element("div", "note", about.filter(Boolean).join(", ")),
      healthOf(op),
      operands.length && element("h4", "", "Operands"),
      operands.length && element("ul", "operands", ...operands),
      own.length && element("h4", "", "Your code, innermost first"),
      own.length && frameList(own),
      library.length && element("details", "",
        element("summary", "", `${library.length} library frames`), frameList(library)),
    ].filter(Boolean));
    if (takeFocus) title.focus();
  }

  function drawPath() {
    const stops = [];
    const select = (chosen, op) => {
      stops.forEach((stop) => stop.setAttribute("aria-pressed", stop === chosen));
      showDetail(byId("path-detail"), op);
    };
    const labels = { input: data.input, origin: "origin", damage: data.damage };
    data.path.forEach(([index, part, inferred, skipped, brief], position) => {
      const op = ops[index];
      const stop = button(`stop ${part} ${op.bad ? "holds-bad" : ""}`, () => select(stop, op),
        labels[part] && element("span", "part", labels[part]),
        element("b", "", op.type.replace(/^__(inference|forward)_|_\d+$/g, "")),
        element("span", "layer", op.layer.split("/").pop() || op.layerClass),
        op.health && healthOf({ ...op, health: brief }));
      const arrow = position > 0 && element("span", inferred ? "arrow inferred" : "arrow");
      if (arrow && inferred) arrow.title = "inferred link";
      const gap = skipped && element("span", "skipped", `${skipped} more ops`);
      stops.push(stop);
      byId("path").append(element("li", "", gap, arrow, stop));
      if (part === "origin") select(stop, op);
    });
  }

  function drawTable() {
    const body = byId("ops").tBodies[0];
    let matches = [];
    const select = (row, op) => {
      body.querySelector("[aria-current]")?.removeAttribute("aria-current");
      row.setAttribute("aria-current", "true");
      showDetail(byId("op-detail"), op);
    };
    const showMore = (count = PAGE) => {
      for (const op of matches.slice(body.rows.length, body.rows.length + count)) {
        const name = button("link", () => select(row, op), op.type);
        const row = element("tr", op.bad ? "holds-bad" : "",
          element("td", "", String(op.index)),
          element("td", "", name, element("span", "code", op.name || op.layerClass)),
          element("td", "", op.pass),
          element("td", "", op.health && healthOf(op)));
        body.append(row);
      }
      byId("more").hidden = body.rows.length >= matches.length;
    };
    const filter = () => {
      const terms = byId("search").value.toLowerCase().split(/\s+/);
      const pass = byId("pass").value;
      const onlyBad = byId("only-bad").checked;
      matches = ops.slice(0, data.listed).filter((op) =>
        (op.bad || !onlyBad) && (!pass || op.pass === pass) &&
        terms.every((term) => op.searchText.includes(term)));
      byId("count").textContent = `${matches.length} of ${data.listed} results`;
      body.replaceChildren();
      showMore();
    };
    for (const id of ["search", "pass", "only-bad"]) byId(id).addEventListener("input", filter);
    byId("more").addEventListener("click", () => showMore());
    filter();

    // Open on the origin, or on the first value that is not finite.
    const origin = data.path.find(([index, part]) => part === "origin" && index < data.listed);
    const start = origin ? ops[origin[0]] : matches.find((op) => op.bad) || matches[0];
    showMore(Math.max(start.index + PAGE / 2 - body.rows.length, 0));
    const row = body.rows[start.index];
    select(row, start);
    body.closest(".scroll").scrollTop = Math.max(row.offsetTop - 150, 0);
  }

  function drawCharts() {
    const style = getComputedStyle(document.body);
    const grid = { gridcolor: style.getPropertyValue("--line"), zerolinecolor: style.getPropertyValue("--line") };
    for (const [name, { data: traces, layout }] of Object.entries(data.figures)) {
      const themed = {
        ...layout,
        paper_bgcolor: "rgba(0,0,0,0)",
        plot_bgcolor: "rgba(0,0,0,0)",
        font: { color: style.color, family: style.fontFamily },
        xaxis: { ...layout.xaxis, ...grid },
        yaxis: { ...layout.yaxis, ...grid },
      };
      Plotly.react(byId(name), traces, themed, { responsive: true, displayModeBar: false });
    }
  }

  if (byId("path")) drawPath();
  if (byId("ops")) drawTable();
  drawCharts();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
})();
