"use strict";
const cards = [...document.querySelectorAll("article[data-name]")].map(element => ({
  element, name: element.dataset.name, input: element.querySelector("input"), action: element.querySelector("select"),
}));
const statusLine = document.getElementById("status");
let unsaved = false;

for (const card of cards) {
  card.action.add(new Option("keep", "keep"));
  card.action.add(new Option("drop", "drop"));
  cards.forEach((other, index) => other !== card && card.action.add(new Option(`merge into ${other.name}`, index)));
  card.element.addEventListener("input", () => {
    unsaved = true;
    document.querySelector("footer").classList.add("edited");
    card.element.classList.toggle("dropped", card.action.value === "drop");
    card.input.disabled = card.action.value !== "keep";
  });
}

// The card at the end of a chain of merges. In a loop, the first of the loop.
function destination(card) {
  const path = [];
  while (!path.includes(card) && cards[card.action.value]) {
    path.push(card);
    card = cards[card.action.value];
  }
  return path.includes(card) ? cards.find(each => path.slice(path.indexOf(card)).includes(each)) : card;
}

function currentReview() {
  const ends = cards.map(destination);
  const kept = cards.filter((card, index) => ends[index] === card && card.action.value !== "drop");
  const renamed = kept.filter(card => card.input.value.trim());
  const groups = kept.map(card => [card, ...cards.filter((other, index) => other !== card && ends[index] === card)]);
  return {
    run: document.body.dataset.run,
    rename: Object.fromEntries(renamed.map(card => [card.name, card.input.value.trim()])),
    merge: groups.filter(group => group.length > 1).map(group => group.map(card => card.name)),
    drop: cards.filter((card, index) => ends[index].action.value === "drop").map(card => card.name),
  };
}

document.getElementById("save").addEventListener("click", () => {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(currentReview(), null, 2)], { type: "application/json" }));
  link.download = "review.json";
  link.click();
  unsaved = false;
  statusLine.textContent = "Saved. Now run: excavate review RUN review.json";
});
addEventListener("beforeunload", event => unsaved && event.preventDefault());
