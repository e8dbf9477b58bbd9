// Links to conversations and turns, and the line by which a conversation is known.

import { h } from "../dom.js";
import { count } from "../format.js";
import { href } from "../router.js";

export const turnHref = ({ conversation, position }) =>
  href("conversation", { turn: position }, conversation);

/** A name that is cut short if it is long. */
export const name = (text) => h("bdi.name", { title: text }, text);

export const conversationLink = (conversation, attributes = {}) =>
  h("a", { href: href("conversation", {}, conversation), ...attributes }, name(conversation));

/** `isNamed` false leaves the conversation's name out. */
export const turnLink = (turn, attributes = {}, isNamed = true) =>
  h(
    "a",
    { href: turnHref(turn), ...attributes },
    `turn ${count(turn.position)}`,
    isNamed && [" of ", name(turn.conversation)],
  );

/** From a label such as `chat#4`. */
export function originLink(label) {
  const at = label.lastIndexOf("#");
  return turnLink({ conversation: label.slice(0, at), position: +label.slice(at + 1) });
}

export const opening = ({ opening, erased, turns }) =>
  opening
    ? h("bdi", { title: opening }, opening)
    : h("i.erased", {}, erased === turns ? "Erased" : erased ? "Partly erased" : "No text");
