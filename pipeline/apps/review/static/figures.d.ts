// The JSON that precision.py produces.

/** The 95% interval of the precision of the `acceptedCount` training videos that score `threshold` or more. */
interface Precision {
  low: number;
  high: number;
  /** Whether `low` reaches the precision under which a concept is flagged. */
  hasPassed: boolean;
  threshold: number;
  acceptedCount: number;
  /** Of the random checks. */
  rightCount: number;
  answerCount: number;
  skippedCount: number;
  /** Of the accepted videos that were annotated for another reason. */
  knownRightCount: number;
  knownCount: number;
}
