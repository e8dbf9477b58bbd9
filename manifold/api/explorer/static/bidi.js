// Keeps users' text from reordering the words beside it.

/** Unicode's embeddings, overrides and isolates. Each acts on whatever follows it. */
export const DIRECTION_CONTROL = /([\u202a-\u202e\u2066-\u2069])/g;

export const withoutControls = (text) => text.replaceAll(DIRECTION_CONTROL, "\ufffd");

/** What `<bdi>` does, for where no element can go: a tooltip, a title, a drawing. */
export const isolated = (text) => `\u2068${withoutControls(text)}\u2069`;
