// Light or dark: as the system has it, until the user picks the other.

const ITEM = "manifold.theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

const system = () => (systemIsDark.matches ? "dark" : "light");
const other = () => ((localStorage.getItem(ITEM) ?? system()) === "dark" ? "light" : "dark");

export function watchTheme(button) {
  const apply = () => {
    document.documentElement.style.colorScheme = localStorage.getItem(ITEM) ?? "";
    button.textContent = other() === "dark" ? "Dark" : "Light";
  };
  button.addEventListener("click", () => {
    if (other() === system()) localStorage.removeItem(ITEM);
    else localStorage.setItem(ITEM, other());
    apply();
  });
  systemIsDark.addEventListener("change", apply);
  apply();
}
