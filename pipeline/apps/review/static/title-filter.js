/**
 * Returns the name of the file in a path or a URL, without its extension. For a YouTube page, returns the video id.
 * @param {string} reference
 */
function getReferencedName(reference) {
  const url = reference.includes("://") ? URL.parse(reference) : null;
  const path = url ? (url.searchParams.get("v") ?? url.pathname.replaceAll("%20", " ")) : reference;
  return path.replace(/^.*[/\\]/, "").replace(/\.[a-z0-9]{2,4}$/i, "");
}

/**
 * Returns the report's test of whether an example has every word of `text`, or is the file or URL that `text` names.
 * @type {(text: string) => (example: Example) => boolean}
 */
export const createTitleFilter = (text) => {
  /** @param {string} value */
  const foldCase = (value) => value.normalize("NFKC").toLowerCase();
  const words = foldCase(text).split(/\s+/);
  const name = foldCase(getReferencedName(text));
  return ({ id, title }) => {
    const foldedId = foldCase(id);
    const foldedText = `${foldedId} ${foldCase(title ?? "")}`;
    const isNamed = name !== "" && (`/${foldedId}`.endsWith(`/${name}`) || foldedId.endsWith(`[${name}]`));
    return isNamed || words.every((word) => foldedText.includes(word));
  };
};
