import { recordAnnotation, revertAnnotation } from "./annotation-changes.js";
import { describeExample } from "./cards.js";
import { createButton, createElement, createNote, replaceContent, showError } from "./dom.js";
import { openExplanation } from "./explanation.js";
import { createPlayer, prefetchClip } from "./player.js";
import { describeReliability, recordCheck, renderCheckResult, waitForChecks } from "./precision.js";
import { getJson } from "./server.js";
import { createConceptLink, state } from "./state.js";
import { registerUndoHandler, undoLastChange } from "./undo.js";

/** @typedef {{example: Example, concept: Concept}} Question */

// Nobody sees and judges a video in less time, so the same answer again is a double click or a repeated key.
const REPEAT_INTERVAL_MS = 350;

/** @type {(question: Question) => void} set by the question view that was rendered last */
let reopenQuestion = () => {};
let latestQuestionViewId = 0;

registerUndoHandler("answer", async (/** @type {AnnotationChange & {question: Question}} */ change) => {
  await revertAnnotation(change);
  reopenQuestion({ ...change.question, concept: { ...change.question.concept, name: change.concept } });
});

/** @type {(a: Question, b: Question) => boolean} */
const isSameQuestion = (a, b) => a.example.id === b.example.id && a.concept.name === b.concept.name;

/** @type {(question: Question | undefined) => Child} */
const renderQuestion = (question) => {
  if (!question) return createElement("h2", {}, "There are no more questions. Retrain to use your answers.");
  const { example, concept } = question;
  const isRandom = example.why === "random check";
  return [
    createElement("h2", {}, "Does it show ", createConceptLink(concept.name), "?"),
    createPlayer(example, concept.name, { isQuestion: true }),
    createElement("p", { id: "question-title", title: example.id }, example.title ?? example.id),
    createNote(
      isRandom ? "Drawn at random from the videos that it accepts." : `${describeExample(example)} · ${example.why}`,
    ),
    concept.precision && createNote(describeReliability(concept)),
  ];
};

/**
 * Shows one question at a time. The next one and its clip are fetched while the current one plays.
 * @type {(concept: string, onlyChecks: boolean) => Promise<Child>}
 */
export const renderQuestionView = async (concept, onlyChecks) => {
  const viewId = ++latestQuestionViewId;
  const container = createElement("div", { id: "question" });
  /** @type {Question[]} */
  let queue = [];
  /** @type {Question | undefined} */
  let displayed;
  /** @type {Question | undefined} only an answered question is explained, since an explanation would bias the answer */
  let answered;
  /** @type {Concept | null} as of the last response */
  let summary = null;
  let latestRequestId = 0;

  function showQuestion() {
    if (!queue.length || queue[0] !== displayed) {
      displayed = queue[0];
      if (displayed) recordCheck(displayed.example, displayed.concept.name, false);
      const result = !displayed && onlyChecks && summary && renderCheckResult(summary);
      replaceContent(container, result || renderQuestion(displayed));
    }
    if (queue[1]) prefetchClip(queue[1].example);
  }

  async function refillQueue() {
    const requestId = ++latestRequestId;
    await waitForChecks();
    /** @type {{concept: Concept, questions: Example[]}} */
    const response = await getJson("questions", { concept, only_checks: onlyChecks });
    if (requestId !== latestRequestId) return;
    summary = response.concept;
    const fetched = response.questions.map((example) => ({ example, concept: response.concept }));
    const [current] = queue;
    // The current question replaces the server's first, so that every sixth remains a random check.
    const replaced =
      current &&
      (fetched.find((question) => isSameQuestion(question, current)) ??
        (current.concept.name === response.concept?.name && fetched[0]));
    queue = [...queue.slice(0, 1), ...fetched.filter((question) => question !== replaced)];
    showQuestion();
  }

  /** @param {Verdict | "skip"} verdict */
  function answerQuestion(verdict) {
    const question = queue.shift();
    if (!question) return;
    if (verdict === "skip") recordCheck(question.example, question.concept.name, true);
    setAnsweredQuestion(verdict === "skip" ? undefined : question);
    const requestId = ++latestRequestId;
    const { id, title } = question.example;
    const details = { question: structuredClone(question) };
    const options = { title: title ?? id, previous: null, kind: "answer", details };
    if (queue.length) showQuestion();
    recordAnnotation({ id, concept: question.concept.name }, verdict, options)
      .then(() => (requestId === latestRequestId ? refillQueue() : undefined))
      .catch(showError);
  }

  /** @type {(label: string, key: string, verdict: Verdict | "skip") => HTMLButtonElement} */
  const createAnswerButton = (label, key, verdict) => {
    let repeatTimer = 0;
    const handlePress = () => {
      if (!button.ariaDisabled) answerQuestion(verdict);
      if (verdict === "skip") return;
      button.ariaDisabled = "true";
      clearTimeout(repeatTimer);
      repeatTimer = setTimeout(() => button.removeAttribute("aria-disabled"), REPEAT_INTERVAL_MS);
    };
    const properties = { className: "single-click", ariaKeyShortcuts: key };
    const button = createButton([label, createElement("kbd", {}, key)], handlePress, properties);
    return button;
  };

  const explainButton = createButton(
    ["Explain the last score", createElement("kbd", {}, "W")],
    () => answered && openExplanation(answered.example, answered.concept.name),
    { ariaKeyShortcuts: "W", disabled: true },
  );

  /** @param {Question | undefined} question */
  function setAnsweredQuestion(question) {
    answered = question;
    explainButton.disabled = !question;
  }

  const buttons = [
    createAnswerButton("Yes", "Y", "right"),
    createAnswerButton("No", "N", "wrong"),
    createAnswerButton("Skip", "S", "skip"),
    explainButton,
  ];
  await refillQueue();
  if (viewId !== latestQuestionViewId) return null; // the handlers below belong to a later view
  state.handleKey = (key) => {
    if (container.isConnected) buttons.find(({ ariaKeyShortcuts }) => ariaKeyShortcuts?.toLowerCase() === key)?.click();
  };
  state.handleRetraining = () => refillQueue().catch(showError);
  reopenQuestion = (question) => {
    if (!container.isConnected) return;
    setAnsweredQuestion(undefined);
    queue = [question, ...queue.filter((other) => !isSameQuestion(other, question))];
    showQuestion();
    refillQueue().catch(showError);
  };
  const undoButton = createButton(["Undo", createElement("kbd", {}, "U")], () => undoLastChange(concept));
  return [container, createElement("p", { id: "answers", className: "row" }, buttons, undoButton)];
};
