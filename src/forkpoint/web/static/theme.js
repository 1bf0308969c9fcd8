// Not a module: it must run before the first paint, or the other theme would flash.
{
  const root = document.documentElement;
  const system = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = localStorage.getItem("forkpoint-theme") ?? "";
  document.addEventListener("click", (event) => {
    if (!event.target.closest("#theme")) return;
    const chosen = (root.dataset.theme || system()) === "dark" ? "light" : "dark";
    // Choosing the system's own theme goes back to following the system.
    root.dataset.theme = chosen === system() ? "" : chosen;
    localStorage.setItem("forkpoint-theme", root.dataset.theme);
  });
}
