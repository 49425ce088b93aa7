import { createElement, createNote, showError } from "./dom.js";
import { formatCount, formatDecimal, formatPercent, formatPlural, formatThreshold } from "./format.js";
import { postJson } from "./server.js";
import { createFlagBadge, createLink } from "./state.js";

/** @param {Precision} precision */
const isExactPrecision = ({ answerCount, knownCount, acceptedCount }) => answerCount + knownCount === acceptedCount;

/** @param {Precision} precision */
function formatPrecisionRange(precision) {
  const { low, high, rightCount, knownRightCount, acceptedCount } = precision;
  if (isExactPrecision(precision)) return formatPercent((rightCount + knownRightCount) / acceptedCount);
  return `${formatPercent(low)} to ${formatPercent(high)}`;
}

/** @param {Precision} precision */
const describePopulation = ({ acceptedCount, threshold }) =>
  `the ${formatPlural(acceptedCount, "training video")} with a score of ${formatThreshold(threshold)} or more`;

/** @param {Precision} precision */
function describeEvidence({ rightCount, answerCount, skippedCount, knownRightCount, knownCount }) {
  const noun = answerCount + skippedCount ? "other annotation" : "annotation";
  const parts = [
    answerCount > 0 && `${rightCount} of ${formatPlural(answerCount, "random check")} right`,
    skippedCount > 0 && `${skippedCount} skipped`,
    knownCount > 0 && `${formatCount(knownRightCount)} of ${formatPlural(knownCount, noun)} right`,
  ];
  return parts.filter(Boolean).join(", ");
}

/**
 * Returns sentences on the concept's measured precision, or else on its estimated quality.
 * @param {Concept} concept
 */
export function describeReliability({ precision, earlierPrecision, quality }) {
  /** @type {(subject: string, result: Precision) => string} */
  const describeResult = (subject, result) =>
    `${subject} ${formatPrecisionRange(result)} on ${describePopulation(result)} (${describeEvidence(result)}).`;
  const sentences = [
    precision && describeResult("Its precision is", precision),
    earlierPrecision && describeResult("An earlier model's precision was", earlierPrecision),
  ].filter(Boolean);
  if (sentences.length || quality == null) return sentences.join(" ");
  return `Its quality of ${formatDecimal(quality)} is estimated from its scores, not measured.`;
}

/**
 * Returns the last screen of a precision check.
 * @param {Concept} concept
 */
export function renderCheckResult(concept) {
  const { name, precision } = concept;
  const backLink = createElement("p", {}, createLink(`Back to ${name}`, { concept: name }, "primary"));
  if (!precision) {
    const reason =
      "No training video reaches its threshold, or that threshold is too low for the review to list its videos.";
    return [createElement("h2", {}, `There is nothing to check for ${name}`), createNote(reason), backLink];
  }
  const isExact = isExactPrecision(precision);
  const method = isExact ? "Every one of them is annotated, so this is exact." : "This is a 95% confidence interval.";
  const skipText =
    "A skipped video may be right or wrong, so it widens the interval. Annotate it on the concept's page.";
  const heading = `The precision of ${name} is ${formatPrecisionRange(precision)}`;
  return createElement(
    "section",
    { id: "check-result" },
    createElement("h2", {}, heading, createFlagBadge(concept)),
    createElement("p", {}, `It describes ${describePopulation(precision)}. ${method}`),
    createElement("p", {}, `Evidence: ${describeEvidence(precision)}.`),
    precision.skippedCount > 0 && createNote(skipText),
    backLink,
  );
}

let pendingChecks = Promise.resolve();

/**
 * Tells the server that a random check is displayed or was skipped, in order. Other questions are not recorded.
 * @type {(example: Example, concept: string, isSkipped: boolean) => void}
 */
export const recordCheck = ({ id, drawKey }, concept, isSkipped) => {
  if (!drawKey) return;
  const body = { id, concept, draw_key: drawKey, is_skipped: isSkipped };
  pendingChecks = pendingChecks.then(() => postJson("checks", body)).catch(showError);
};

/** Resolves once the server has responded to every `recordCheck` so far. */
export const waitForChecks = () => pendingChecks;
