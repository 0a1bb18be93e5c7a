// The dialog in which a new class is named.

const OFFERED = "other";

const key = name => name.normalize("NFKC").toLowerCase().replace(/\s+/g, " ").trim();

export class Naming {
  #classes = [];

  // `onName` is given the name and the event.
  constructor(dialog, box, note, button, onName) {
    Object.assign(this, {dialog, box, note, button, onName});
    box.addEventListener("input", () => this.#describe());
    box.addEventListener("keydown", event => event.key === "Enter" && !event.isComposing && this.#submit(event));
    button.addEventListener("click", event => this.#submit(event));
  }

  // The name that is offered is selected, so that typing replaces it.
  open(classes, typed) {
    this.#classes = classes;
    this.box.value = typed.trim() || (this.#known(OFFERED) ? "" : OFFERED);
    this.#describe();
    this.dialog.showModal();
    if (!typed.trim()) this.box.select();
  }

  #known(name) {
    return this.#classes.find(own => own === name.trim()) ?? this.#classes.find(own => key(own) === key(name));
  }

  #describe() {
    const name = key(this.box.value), known = this.#known(this.box.value);
    let note = "The model learns it at the next refit. Undo takes it back.";
    if (name === OFFERED) note = "“other” is for rows that fit no class. Take it, or type another name.";
    if (known) note = `The class “${known}” exists already, and the row gets that label.`;
    if (this.note.textContent !== note) this.note.textContent = note;
    this.button.firstChild.textContent = known ? "Label the row" : "Add it and label the row";
    this.button.disabled = !name;
  }

  #submit(event) {
    event.preventDefault();
    if (event.repeat || this.button.disabled) return;
    this.dialog.close();
    this.onName(this.#known(this.box.value) ?? this.box.value.trim(), event);
  }
}
