"use strict";

const table = document.querySelector("#trials");

// Numbers come before text, and empty cells last, whichever way the column is sorted.
function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const collator = new Intl.Collator(undefined, { numeric: true });
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const { dataset, textContent: text } = row.cells[heading.cellIndex];
    return { row, text, number: Number(dataset.number), kind: dataset.number ? 0 : text ? 1 : 2 };
  });
  keyed.sort((a, b) => a.kind - b.kind || sign * (a.kind ? collator.compare(a.text, b.text) : a.number - b.number));
  table.tBodies[0].replaceChildren(...keyed.map((each) => each.row));
  for (const each of table.tHead.rows[0].cells) each.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
}

table.tHead.addEventListener("click", ({ target }) => sortBy(target.closest("th")));

document.addEventListener("pointerover", ({ target }) => {
  const trial = target.closest("[data-trial]")?.dataset.trial;
  for (const each of document.querySelectorAll(".picked")) each.classList.remove("picked");
  if (!trial) return;
  for (const each of document.querySelectorAll(`[data-trial="${CSS.escape(trial)}"]`)) each.classList.add("picked");
});
