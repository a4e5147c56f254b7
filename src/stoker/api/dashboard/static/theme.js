const KEY = "stoker-theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

/** The theme follows the system's until the button is pressed. */
export function offerThemes(button) {
  const system = () => (systemIsDark.matches ? "dark" : "light");
  const other = () => ((localStorage.getItem(KEY) ?? system()) === "dark" ? "light" : "dark");
  function apply() {
    document.documentElement.dataset.theme = localStorage.getItem(KEY) ?? system();
    button.textContent = other() === "dark" ? "Dark theme" : "Light theme";
  }
  button.onclick = () => {
    if (other() === system()) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, other());
    apply();
  };
  systemIsDark.onchange = apply;
  apply();
}
