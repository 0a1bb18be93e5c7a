// The link to the server. An action shows at once, and is sent in order until the server has it.

export const SKIP = -1;

const POLL_MS = 400;
const PATIENCE_MS = 15000;
const GONE = "The server does not answer. If it has ended, start hf-divbias label again and open its new address.";

const isLabel = answer => answer !== null && answer !== SKIP;
const isNewLabel = ({row, label}) => isLabel(label) && !isLabel(row.answer);

// What each kind of action will do to the state, once the server has it.
const EFFECTS = {
  answer(state, {row, label}) {
    state.count += isNewLabel({row, label});
    state.fitted &&= label === SKIP;
    state.given = [...state.given, {row, label}];
    state.queue = state.queue.filter(other => other.id !== row.id);
  },
  undo(state, {row, label}) {
    state.count -= isNewLabel({row, label});
    state.fitted &&= label === SKIP;
    state.given = state.given.slice(0, -1);
    if (row.answer === null) state.queue = [row, ...state.queue.filter(other => other.id !== row.id)];
  },
  ignore(state) {
    state.asks_cues = false;
  },
  more(state) {
    state.goal = (Math.floor(state.count / state.rows) + 1) * state.rows;
  },
  finish(state) {
    state.phase = "finishing";
  },
};

export class Link {
  failure = null; // Why the latest exchange failed.
  refusal = null; // Why the server would not do an action.
  #known = null;
  #unsent = [];
  #numbers = 0;
  #tab = String(Math.random());
  #wake = () => {};
  #waiting = [];

  // The server's state, with the actions that are on their way.
  get state() {
    if (!this.#known) return null;
    const state = {...this.#known};
    for (const action of this.#unsent) EFFECTS[action.kind](state, action);
    return state;
  }

  get unsaved() {
    return this.#unsent.filter(action => action.row).length;
  }

  send(action) {
    this.#unsent.push({...action, number: this.#numbers++});
    this.refusal = null;
    this.#wake();
  }

  async answers() {
    while (this.#unsent.length && !this.failure) await new Promise(resolve => this.#waiting.push(resolve));
    return request("answers");
  }

  async cues() {
    return (await request("cues")).cues;
  }

  // One exchange at a time, so that each reply has just the actions that were sent before it.
  async run(onChange) {
    while (this.#known?.phase !== "finished") {
      await this.#exchange();
      onChange();
      for (const resolve of this.#waiting.splice(0)) resolve();
      if (this.failure || !this.#unsent.length) {
        await new Promise(resolve => setTimeout((this.#wake = resolve), POLL_MS));
      }
    }
  }

  async #exchange() {
    const actions = this.#unsent.map(action => ({...action, row: action.row?.id}));
    const body = JSON.stringify({tab: this.#tab, actions});
    try {
      this.#known = await request("exchange", {method: "POST", headers: {"Content-Type": "application/json"}, body});
      this.#unsent.splice(0, actions.length);
      this.refusal = this.#known.refused ?? this.refusal;
      this.failure = null;
    } catch (error) {
      this.failure = error.message;
    }
  }
}

async function request(path, options) {
  const reply = await fetch(path, {...options, signal: AbortSignal.timeout(PATIENCE_MS)}).catch(() => null);
  if (reply?.ok) return reply.json();
  const ours = reply?.headers.get("Content-Type")?.startsWith("text/plain"); // Or else a proxy has answered.
  throw new Error(ours ? await reply.text() : GONE);
}
