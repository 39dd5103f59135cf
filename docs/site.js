// The search takes a leading "-" for "not", and splits words at the others. So the index holds each
// flag with non-breaking hyphens (see scripts/site_hooks.py), and a flag that is typed gets them too.
document.addEventListener("input", ({ target }) => {
  if (target.name !== "query") return;
  const typed = target.value, caret = target.selectionStart;
  const query = typed.replace(/(^|\s)[-\u2011]{2}\S*/g, flag => flag.replaceAll("-", "\u2011"));
  if (query === typed) return;
  target.value = query;
  target.setSelectionRange(caret, caret);
}, true);
