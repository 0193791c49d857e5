// All that the reader has chosen of a view is in its address, after the #, so that the address can be shared.
// A field with `data-setting` is bound to the setting of that name.

const view = {
  settings: new URLSearchParams(location.hash.slice(1)),
  onChange() {},
  get: (name) => view.settings.get(name) ?? "",
  set(changes) {
    for (const [name, value] of Object.entries(changes))
      value ? view.settings.set(name, value) : view.settings.delete(name);
    history.replaceState(null, "", view.settings.size ? `#${view.settings}` : location.pathname);
    view.changed();
  },
  changed() {
    for (const field of document.querySelectorAll("[data-setting]")) {
      const value = view.get(field.dataset.setting);
      if (field.type === "checkbox") field.checked = Boolean(value);
      // A list whose options come later has none for "no choice", and keeps what it shows.
      else if (field.value !== value && (value || !field.options || field.querySelector('[value=""]')))
        field.value = value;
    }
    view.onChange();
  },
};

addEventListener("hashchange", () => {
  view.settings = new URLSearchParams(location.hash.slice(1));
  view.changed();
});

document.addEventListener("input", ({ target }) => {
  if (!target.dataset.setting) return;
  // Another filter has other pages.
  view.set({
    [target.dataset.setting]: target.type === "checkbox" ? target.checked && "1" : target.value,
    ...(target.id === "search" && { page: "" }),
  });
});
