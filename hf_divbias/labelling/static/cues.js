// Asks, before the first row, whether each cue that the model leans on should matter.

export class Cues {
  #dialog; #list; #button; #make;
  #opened = false;

  constructor(dialog, list, button, make, onAnswer) {
    [this.#dialog, this.#list, this.#button, this.#make] = [dialog, list, button, make];
    list.addEventListener("change", () => this.#drawButton());
    button.addEventListener("click", () => {
      onAnswer(this.#ticked());
      dialog.close();
    });
  }

  // Only once for each load of the page: Esc puts the question off.
  async open(load) {
    if (this.#opened) return;
    this.#opened = true;
    const cues = await load().catch(() => []);
    if (!cues.length) return;
    this.#list.replaceChildren(...cues.map(cue => this.#item(cue)));
    this.#drawButton();
    this.#dialog.showModal();
  }

  #item({number, title, evidence, pictures, pieces}) {
    const make = this.#make;
    const example = [
      ...pictures.map(src => make("img", {src, alt: ""})),
      ...pieces.map((piece, index) => (index % 2 ? make("mark", {}, piece) : piece)),
    ];
    const words = make("span", {},
      make("b", {dir: "auto"}, title),
      make("small", {}, evidence),
      make("span", {className: "example", dir: "auto"}, ...example),
    );
    return make("li", {}, make("label", {}, make("input", {type: "checkbox", value: number}), words));
  }

  #ticked() {
    return [...this.#list.querySelectorAll(":checked")].map(box => Number(box.value));
  }

  #drawButton() {
    const count = this.#ticked().length;
    this.#button.textContent = count ? `Ignore ${count === 1 ? "this cue" : `these ${count} cues`}` : "They may all matter";
  }
}
