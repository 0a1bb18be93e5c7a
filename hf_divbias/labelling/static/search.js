// The search box for many classes. Its list has a place of its own, and covers nothing.

const plain = text => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[\s_]+/g, " ").trim();

// How well a name fits what was typed: the lower the better, and -1 if it does not.
function rank(name, typed) {
  const own = plain(name), wanted = plain(typed), words = wanted.split(" ");
  return [
    name === typed.trim(),
    own === wanted,
    own.startsWith(wanted),
    words.every(word => ` ${own}`.includes(` ${word}`)),
    words.every(word => own.includes(word)),
  ].indexOf(true);
}

export class Search {
  #classes = [];
  #matches = [];
  #marked = -1;

  // `onPick` is given a class's name and the event.
  constructor(box, list, onPick) {
    Object.assign(this, {box, list, onPick});
    box.addEventListener("input", () => this.#filter());
    box.addEventListener("keydown", event => this.#onKey(event));
    list.addEventListener("click", event => {
      const index = event.target.dataset.index;
      if (index !== undefined) onPick(this.#classes[index], event);
    });
  }

  set classes(classes) {
    this.#classes = classes;
    this.#filter();
  }

  clear() {
    if (!this.box.value && this.#marked < 0) return;
    this.box.value = "";
    this.#filter();
  }

  #filter() {
    const typed = this.box.value, ranks = this.#classes.map(name => rank(name, typed));
    this.#matches = [...ranks.keys()].filter(index => ranks[index] >= 0).sort((a, b) => ranks[a] - ranks[b]);
    const options = this.#matches.map(index => option(this.#classes[index], {id: `class-${index}`, "data-index": index}));
    this.list.replaceChildren(...(options.length ? options : [option("No class has that name. New class adds it.", {"aria-disabled": true})]));
    this.list.scrollTop = 0;
    this.list.classList.toggle("filtered", Boolean(typed.trim()));
    this.#mark(typed.trim() && options.length ? 0 : -1);
  }

  #mark(position) {
    this.#marked = position;
    [...this.list.children].forEach((item, at) => item.setAttribute("aria-selected", at === position));
    const item = this.list.children[position];
    if (!item) return this.box.removeAttribute("aria-activedescendant");
    this.box.setAttribute("aria-activedescendant", item.id);
    item.scrollIntoView({block: "nearest"});
  }

  #onKey(event) {
    if (event.isComposing) return;
    const step = {ArrowDown: 1, ArrowUp: -1}[event.key];
    if (step) {
      event.preventDefault();
      this.#mark(Math.min(Math.max(this.#marked + step, 0), this.#matches.length - 1));
    } else if (event.key === "Enter" && !event.repeat && this.#marked >= 0) {
      event.preventDefault();
      this.onPick(this.#classes[this.#matches[this.#marked]], event);
    } else if (event.key === "Escape") {
      this.clear();
    }
  }
}

function option(text, attributes) {
  const item = Object.assign(document.createElement("li"), {textContent: text});
  for (const [name, value] of Object.entries({role: "option", ...attributes})) item.setAttribute(name, value);
  return item;
}
