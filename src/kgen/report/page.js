"use strict";
// Everything from the results reaches the page as text, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const table = document.getElementById("problems");
const filter = document.getElementById("filter");
const dialog = document.getElementById("detail");
const rows = [...table.tBodies[0].rows];
const searched = rows.map((row) => `${row.textContent} ${row.dataset.source}`.toLowerCase());

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/);
  rows.forEach((row, index) => (row.hidden = !words.every((word) => searched[index].includes(word))));
  document.getElementById("shown").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

function sortBy(head) {
  const sign = head.ariaSort === "ascending" ? -1 : 1;
  for (const other of head.parentElement.cells) other.ariaSort = null;
  head.ariaSort = sign > 0 ? "ascending" : "descending";
  const numeric = head.classList.contains("number");
  const compare = numeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const keyed = rows.map((row) => {
    const cell = row.cells[head.cellIndex];
    return [numeric ? cell.dataset.value : cell.textContent, row];
  });
  // What was not measured comes last in either direction.
  keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * compare(a, b));
  const body = document.createElement("tbody");
  for (const [, row] of keyed) body.append(row);
  table.tBodies[0].replaceWith(body);
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function describeRun([name, schedule, status, time], index) {
  const instance = Object.hasOwn(data.instances, name) ? data.instances[name] : null;
  const summary = element("summary", element("code", schedule ?? "no schedule"), ` ${status}`, time ? `, ${time} us` : "");
  const run = element("details", summary);
  run.open = index === 0;
  if (instance) {
    const { registers, spill_bytes, compile_s, text } = instance;
    const facts = `: ${registers} registers, ${spill_bytes} bytes spilled, compiled in ${compile_s} s`;
    run.append(element("p", element("code", name), compile_s === null ? "" : facts));
    run.append(element("pre", text.map((paragraph) => data.paragraphs[paragraph]).join("\n\n")));
  }
  return run;
}

function show(row) {
  dialog.querySelector("h2").replaceChildren(row.cells[0].textContent, element("small", row.dataset.source));
  document.getElementById("runs").replaceChildren(...data.runs[row.dataset.index].map(describeRun));
  dialog.showModal();
  dialog.scrollTop = 0;
}

filter.addEventListener("input", applyFilter);
document.addEventListener("click", ({ target }) => {
  if (target.matches("#problems th button")) sortBy(target.parentElement);
  else if (target.matches("#problems td button")) show(target.closest("tr"));
  else if (target.matches(".plot circle")) show(rows.find((row) => row.cells[0].textContent === target.textContent));
});
applyFilter();
