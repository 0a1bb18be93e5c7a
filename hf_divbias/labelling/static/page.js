// Draws the state, and turns keys and clicks into actions. Users' text only ever becomes text nodes.

import {Cues} from "./cues.js";
import {Link, SKIP} from "./link.js";
import {Naming} from "./naming.js";
import {Search} from "./search.js";

const READING_MS = 150; // Nobody has read a row sooner, so an earlier key was meant for the row before.
const LONG_TEXT = 400;
const LOADED_AHEAD = 6;

const $ = id => document.getElementById(id);
const link = new Link();
const search = new Search($("search"), $("options"), answer);
const naming = new Naming($("naming"), $("name"), $("name-note"), $("add"), answer);
const cues = new Cues($("cues"), $("cue-list"), $("answer-cues"), make, findings => send("ignore", {findings}));
const pictures = new Map();
const drawn = new Map();

let state = null;
let shown = null; // The row on the screen. Only the user's own action replaces it.
let readableAt = Infinity;
let hint = null;

// Actions

// A label is a class's name, which may be a new one, or SKIP.
function answer(label, event) {
  if (!shown || link.failure) return;
  const seen = event.timeStamp >= readableAt && !isSecondClick(event);
  if (!seen) {
    hint = "Too quick: this row has no answer yet.";
  } else if (label === shown.answer || (label === SKIP && shown.answer !== null)) {
    show(null);
  } else if (label === SKIP || !pictures.get(shown.id)?.broken) {
    link.send({kind: "answer", row: shown, label});
    show(null);
  }
  draw();
}

function undo(event) {
  const latest = state.given.at(-1);
  if (!latest || state.phase !== "open" || link.failure || isSecondClick(event)) return;
  link.send({kind: "undo", ...latest});
  show(latest.row, 0);
  draw();
}

function send(kind, more = {}) {
  link.send({kind, ...more});
  draw();
}

function isSecondClick(event) {
  return event.type === "click" && event.detail > 0 && event.detail % 2 === 0;
}

function nameClass() {
  if ($("new-class").disabled) return;
  $("naming-row").replaceChildren(excerpt(shown));
  naming.open(state.classes, $("search").value);
}

async function openList() {
  if (state?.phase !== "open" || $("list").open) return;
  $("answers").replaceChildren();
  $("answers").className = state.pictures ? "pictures" : "";
  $("list-note").textContent = "Loading…";
  $("list").showModal();
  try {
    const {rows, total} = await link.answers();
    const which = rows.length < total ? `The latest ${rows.length} of ${total}. ` : "";
    $("list-note").textContent = rows.length ? `${which}Choose one to change it.` : "There are none yet.";
    $("answers").replaceChildren(...rows.map(listed));
    $("answers").querySelector("button")?.focus();
  } catch (error) {
    $("list-note").textContent = error.message;
  }
}

function listed(row) {
  const button = make("button", {}, excerpt(row), chip(row.answer));
  button.addEventListener("click", () => {
    $("list").close();
    show(row);
    draw();
  });
  return make("li", {}, button);
}

// The row

function show(row, readingMs = READING_MS) {
  shown = row;
  hint = null;
  search.clear();
  drawn.delete("focus");
  $("row").dataset.id = row?.id ?? "";
  $("row").replaceChildren(...(row ? [state.pictures ? picture(row) : texts(row)] : []));
  $("row").scrollTop = 0;
  const image = row && state.pictures ? picture(row) : null;
  readableAt = image && !image.complete ? Infinity : performance.now() + readingMs;
  if (!readingMs) readableAt = 0;
  if (image?.broken) showBroken();
}

function texts(row) {
  const parts = row.texts.flatMap((text, index) => [
    ...(row.texts.length > 1 ? [make("h2", {}, state.columns[index])] : []),
    make("p", {dir: "auto"}, text),
  ]);
  return make("div", {className: row.texts.join("").length > LONG_TEXT ? "long" : ""}, ...parts);
}

function picture(row) {
  if (!pictures.has(row.id)) {
    const image = make("img", {src: `picture/${row.id}`, alt: "The picture to label"});
    image.onload = image.onerror = event => {
      image.broken = event.type === "error";
      image.classList.toggle("small", Math.max(image.naturalWidth, image.naturalHeight) < 100);
      if (shown?.id !== row.id) return;
      if (readableAt === Infinity) readableAt = performance.now() + READING_MS;
      if (image.broken) showBroken();
    };
    image.decode().catch(() => {}); // Now, and not when it is due.
    pictures.set(row.id, image);
  }
  return pictures.get(row.id);
}

function showBroken() {
  const text = "This picture cannot be read. If its file was moved, put it back and reload. Or skip it.";
  $("row").replaceChildren(make("div", {className: "long"}, make("p", {}, text)));
}

function loadAhead() {
  const rows = [shown, ...state.queue.slice(0, LOADED_AHEAD), ...state.given.slice(-2).map(given => given.row)];
  const wanted = new Set(rows.filter(Boolean).map(row => picture(row) && row.id));
  for (const id of pictures.keys()) if (!wanted.has(id)) pictures.delete(id);
}

// Drawing

function draw() {
  state = link.state;
  drawNotice();
  if (!state) return;
  const open = state.phase === "open";
  if (!open && shown) show(null);
  if (!shown || link.failure) $("naming").close();
  if (open && !shown && state.count < state.goal && state.queue.length) show(state.queue[0]);
  if (open && state.asks_cues) cues.open(() => link.cues());
  if (state.pictures && !link.failure) loadAhead();
  const resting = !shown && (!open || state.count >= state.goal || state.exhausted);
  document.body.classList.toggle("resting", resting);
  document.body.classList.toggle("searching", !state.keys);
  $("question").hidden = !shown;
  $("summary").hidden = Boolean(shown);
  $("choices").hidden = resting;
  $("tools").hidden = !open;
  drawFrame(open, resting);
  drawChoices();
  drawLast();
  shown ? drawInstruction() : drawSummary(resting);
  if (!inDialog()) once("focus", Boolean(shown) && !link.failure, focusOnWork);
}

function drawNotice() {
  const unsaved = link.unsaved ? ` ${counted(link.unsaved, "answer")} could not be stored yet.` : "";
  const held = "Another command is using this run. Your answers are stored, and the refit waits for it.";
  const problem = state?.problem && `The model could not be refitted. Your answers are stored. ${state.problem}`;
  const notice = link.failure ? link.failure + unsaved : link.refusal || (state?.held && held) || problem || state?.cue_problem;
  $("notice").hidden = !notice;
  write("notice", notice || "");
}

function drawFrame(open, resting) {
  document.title = `Labelling ${state.run}`;
  write("run", `${state.run} · target: ${state.target}`);
  write("progress", open && state.count <= state.goal ? `${state.count} of ${state.goal} labelled` : `${state.count} labelled`);
  Object.assign($("meter"), {max: state.goal, value: open ? state.count : state.goal});
  once("status", [state.verdict, resting], () => drawStatus(resting));
  write("activity", link.failure ? "" : state.repairing ? "Repairing" : state.refitting ? "Refitting" : "");
  $("open-list").hidden = $("finish").hidden = !open;
  $("finish").classList.toggle("strong", resting && ranOut());
  $("undo").disabled = !state.given.length || Boolean(link.failure);
  document.body.dataset.unsaved = link.unsaved;
}

function drawChoices() {
  once("classes", state.classes, () => {
    const count = state.classes.length, longest = Math.max(...state.classes.map(name => name.length));
    const perLine = longest > 24 ? 3 : longest > 12 ? 4 : 5;
    $("buttons").hidden = !state.keys;
    $("finder").hidden = Boolean(state.keys);
    $("buttons").className = count > 4 || longest > 24 ? "many" : "";
    $("buttons").style.setProperty("--columns", Math.ceil(count / Math.ceil(count / perLine)));
    $("buttons").style.setProperty("--narrow-columns", count === 3 || (longest > 24 && count < 6) ? 1 : 2);
    $("buttons").replaceChildren(...(state.keys ?? []).map(classButton));
    $("new-class").setAttribute("aria-keyshortcuts", state.keys ? "N" : "Plus");
    search.classes = state.keys ? [] : state.classes;
  });
  for (const control of [...$("buttons").children, $("search"), $("skip")]) control.disabled = !shown || Boolean(link.failure);
  $("new-class").disabled = $("skip").disabled || Boolean(pictures.get(shown.id)?.broken);
  $("skip").firstChild.textContent = shown && shown.answer !== null ? "Keep" : "Skip";
}

function classButton(key, index) {
  const name = state.classes[index];
  const button = make("button", {className: "strong", title: name}, make("kbd", {ariaHidden: true}, key), make("span", {}, name));
  button.setAttribute("aria-keyshortcuts", key);
  button.addEventListener("click", event => answer(name, event));
  return button;
}

function drawInstruction() {
  const thing = state.pictures ? "picture" : state.columns.length > 1 ? "pair" : "text";
  const how = state.keys ? "Press a key or click." : "Type or click.";
  const earlier = shown.answer === SKIP ? "You skipped this row." : `This row is labelled “${shown.answer}”.`;
  $("question").classList.toggle("changing", shown.answer !== null);
  write("instruction", shown.answer === null ? `Which class fits this ${thing}? ${how}` : `${earlier} Choose a class, or keep it.`);
}

function drawLast() {
  const latest = state.given.at(-1);
  once("last", [hint, latest], () => {
    const parts = latest ? [chip(latest.label, "✓ "), excerpt(latest.row)] : ["Answers are saved at once."];
    $("last").replaceChildren(...(hint ? [hint] : parts));
  });
}

function drawSummary(resting) {
  const open = state.phase === "open", finished = state.phase === "finished";
  const [heading, reason] = summaryWords(resting);
  write("heading", heading);
  write("reason", reason);
  const working = !finished && !(open && resting && state.fitted);
  $("work").hidden = !working || Boolean(link.failure || state.held || (open && state.problem));
  $("verdict").hidden = working;
  $("next").hidden = !open || !resting || ranOut();
  const more = (Math.floor(state.count / state.rows) + 1) * state.rows - state.count;
  once("more", more, () => $("more").replaceChildren(`Label ${more} more`, make("kbd", {ariaHidden: true}, "Enter")));
  drawWork(resting);
  once("verdict", [state.verdict, finished, ranOut()], drawVerdict);
}

function summaryWords(resting) {
  if (state.phase === "finished") return ["Finished", `The model is in ${state.model}. You can close this page.`];
  if (state.phase === "finishing") return ["Finishing", "Your answers are stored."];
  if (!resting) return ["One moment", "You are ahead of the model."];
  if (ranOut()) return ["No rows are left", "Each target row is labelled, skipped or a training row. Press Finish at the top."];
  const earlier = state.earlier ? `The run also has ${counted(state.earlier, "label")} from before this target. ` : "";
  return [`${counted(state.count, "label")} so far`, `${earlier}Label more, or press Finish at the top.`];
}

function ranOut() {
  return state.exhausted && !state.queue.length;
}

function drawWork(resting) {
  if (!state.progress) {
    $("work-meter").removeAttribute("value");
    return write("work-text", resting ? "Refitting the model with your latest answers…" : "Choosing the next rows…");
  }
  const [share, seconds] = state.progress;
  const left = seconds < 90 ? counted(Math.max(5, 5 * Math.round(seconds / 5)), "second") : counted(Math.round(seconds / 60), "minute");
  $("work-meter").value = share;
  write("work-text", `Fine-tuning your model: ${Math.floor(100 * share)}%${seconds ? `, about ${left} left` : ""}.`);
}

function drawVerdict() {
  const {headline, basis, figures, notes, advice, step, command} = state.verdict, finished = state.phase === "finished";
  const card = ({name, number, unit, interval}) => make("div", {},
    make("dt", {}, name),
    make("dd", {className: "value"}, number, make("small", {}, unit)),
    make("dd", {className: "range"}, interval),
  );
  write("headline", headline);
  write("basis", basis);
  $("figures").replaceChildren(...figures.map(card));
  $("notes").replaceChildren(...notes.map(note => make("p", {}, note)));
  write("advice", finished ? step : ranOut() ? "" : advice);
  write("command", finished ? command : "");
}

function drawStatus(resting) {
  const {basis, figures, advice, warning} = state.verdict;
  const figure = ({name, number, unit, interval}, index) =>
    make("span", {}, `${name} ${number}${unit}`, index < figures.length - 1 ? " · " : interval && ` (${interval})`);
  const parts = [make("span", {}, basis), make("b", {}, ...figures.map(figure))];
  $("status").replaceChildren(...(resting ? [] : warning ? [warning] : basis ? parts : [advice]));
}

// In a notebook's frame, the focus is taken only once the user has given it.
function focusOnWork() {
  if (window.top !== window && !document.hasFocus()) return;
  const typing = !state.keys && matchMedia("(pointer: fine)").matches;
  $(shown ? (typing ? "search" : "row") : "summary").focus({preventScroll: true});
}

function chip(label, mark = "") {
  return make("span", {className: "chip"}, label === SKIP ? "Skipped" : mark + label);
}

function excerpt(row) {
  if (state.pictures) return make("img", {loading: "lazy", src: `thumbnail/${row.id}`, alt: "Picture"});
  return make("span", {className: "excerpt", dir: "auto"}, row.texts.map(text => text.slice(0, 200)).join(" · "));
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Redraws a part only when its value has changed, which spares selections, the focus and screen readers.
function once(part, value, redraw) {
  const text = JSON.stringify(value);
  if (drawn.get(part) === text) return;
  drawn.set(part, text);
  redraw();
}

function write(id, text) {
  once(id, text, () => ($(id).textContent = text));
}

function counted(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

// Keys and clicks

function onKey(event) {
  if (event.repeat && event.key === "Enter") event.preventDefault(); // It would press a button again and again.
  if (!state || event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if ($("naming").open || $("cues").open) return;
  const action = $("list").open ? listKey(event) : pageKey(event);
  if (action) {
    event.preventDefault();
    action();
  } else if (shown && !state.keys && !$("list").open && /^\S$/u.test(event.key)) {
    $("search").focus(); // The letter then goes into the box.
  }
}

function inDialog() {
  return Boolean(document.querySelector("dialog[open]"));
}

function listKey(event) {
  const neighbour = {ArrowDown: "next", ArrowRight: "next", ArrowUp: "previous", ArrowLeft: "previous"}[event.key];
  return neighbour && (() => event.target.closest("li")?.[`${neighbour}Sibling`]?.firstChild.focus());
}

function pageKey(event) {
  const pages = {PageDown: 1, PageUp: -1}[event.key];
  if (pages && shown) return () => $("row").scrollBy(0, 0.85 * pages * $("row").clientHeight);
  if (event.repeat) return null;
  const key = event.key.toLowerCase(), skip = () => answer(SKIP, event), back = () => undo(event);
  if (key === "enter" && $("more").offsetParent && !event.target.closest("button")) return () => send("more");
  if (key === "+" && (state.keys || !state.classes.some(name => name.includes("+")))) return nameClass;
  if (!state.keys) return $("search").value ? null : {arrowleft: back, arrowright: skip}[key];
  const digit = /^\d$/.test(key) ? key : event.code.match(/^Digit(\d)$/)?.[1]; // Some layouts need Shift for digits.
  const index = state.keys.indexOf(digit);
  if (index >= 0) return () => answer(state.classes[index], event);
  return {s: skip, arrowright: skip, u: back, arrowleft: back, a: openList, n: nameClass}[key];
}

const CLICKS = {
  skip: event => answer(SKIP, event),
  undo,
  more: event => isSecondClick(event) || send("more"),
  finish: () => send("finish"),
  "new-class": nameClass,
  "close-naming": () => $("naming").close(),
  "close-cues": () => $("cues").close(),
  "open-list": openList,
  "close-list": () => $("list").close(),
};
for (const [id, action] of Object.entries(CLICKS)) $(id).addEventListener("click", event => state && action(event));
document.addEventListener("keydown", onKey);
document.addEventListener("keyup", event => $("row").classList.toggle("tabbed", event.key === "Tab"));
for (const id of ["list", "naming", "cues"]) $(id).addEventListener("close", () => inDialog() || focusOnWork());
// A clicked button must not keep the focus, or Space and Enter would press it again.
for (const id of ["buttons", "options", "tools"]) {
  $(id).addEventListener("mousedown", event => event.target.closest("button, li") && event.preventDefault());
}
window.addEventListener("beforeunload", event => link.unsaved && event.preventDefault());
link.run(draw);
