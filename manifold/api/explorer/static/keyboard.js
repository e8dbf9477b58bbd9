// The up and down arrows move among the `data-item`s of a `data-list`.

const STEPS = { ArrowDown: 1, ArrowUp: -1 };

export const isTyping = (event) => event.target.matches("input, select, textarea");

export const hasModifier = (event) => event.ctrlKey || event.metaKey || event.altKey;

export function watchArrows(main) {
  main.addEventListener("keydown", (event) => {
    const step = STEPS[event.key];
    if (!step || isTyping(event) || hasModifier(event)) return;
    // From the page itself, down enters the list of a view that is mostly a list.
    const list = event.target === main ? mainList() : event.target.closest("[data-list]");
    const items = [...(list?.querySelectorAll("[data-item]") ?? [])];
    const next = items[items.indexOf(event.target) + step];
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
}

export const mainList = () => document.querySelector("[data-list=main]");
