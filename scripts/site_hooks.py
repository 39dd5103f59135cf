"""What MkDocs needs to build the manual's site; see mkdocs.yml.

The site has the repository's own layout, so that the same links work in both.
"""

import dataclasses
import html
import io
import json
import pkgutil
import re
import runpy
from contextlib import redirect_stdout, suppress
from pathlib import Path

import griffe
import jupytext
from latex2mathml.converter import convert
from mkdocs.exceptions import PluginError
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

import ntklab
from ntklab.cli.main import COMMANDS, run

ROOT = Path(__file__).resolve().parents[1]
SOURCES = (
    *("README.md", "CHANGELOG.md", "docs/**/*.*"),
    *("figures/*.md", "figures/*.png", "figures/*.gif", "figures/*.csv"),
    *("ntklab/lecture/grids/*.toml", "notebooks/*.md", "notebooks/outputs/*.png"),
)
API = "docs/api.md"
FLAG = re.compile(r"(?<![\w-])--[a-z][\w.-]*\w")
SEARCH_BOOSTS = {"docs/commands.md": 5, "CHANGELOG.md": 0.2}  # a flag's own entry comes first
stored_outputs = runpy.run_path(str(ROOT / "scripts" / "run_notebooks.py"))["stored_outputs"]
PUBLIC = sorted(ntklab.__all__, key=str.lower)
# The public members of those names that have internal ones too.
MEMBERS = {
    **{name: [] for name in ("MLP", "Model", "Task", "Training")},
    **{name: ["from_toml", "from_run"] for name in ("CurveConfig", "SweepConfig")},
    "plots": ntklab.plots.__all__,
}


def default_of(field):
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def as_code(value):
    """A value as one would write it: a config with only the keys that differ from its defaults."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    changed = [f.name for f in dataclasses.fields(value) if getattr(value, f.name) != default_of(f)]
    return f"{type(value).__name__}({', '.join(f'{k}={getattr(value, k)!r}' for k in changed)})"


class PlainEntries(griffe.Extension):
    """Make the entries of the API reference read as a user would write the code."""

    def on_attribute_instance(self, *, attr, **keywords):
        """Show the default of a dataclass's field, and not the expression that declares it."""
        if attr.parent.is_class and attr.value:
            fields = getattr(pkgutil.resolve_name(attr.parent.path), "__dataclass_fields__", {})
            if attr.name in fields and default_of(fields[attr.name]) is not dataclasses.MISSING:
                attr.value = as_code(default_of(fields[attr.name]))

    def on_instance(self, *, obj, **keywords):
        """Mark the `>>>` examples as code, which Markdown would take for quotations."""
        if obj.docstring:
            example = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.M | re.S)
            obj.docstring.value = example.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


def api_page():
    """The Markdown of the API reference, with an entry for each public name."""
    entries = {name: f"::: ntklab.{name}" for name in PUBLIC}
    for name, members in MEMBERS.items():
        entries[name] += f"\n    options: {{members: {members}, inherited_members: true}}"
    opening = "Every public name, from its docstring. [Python interface](python.md) groups them."
    return "\n\n".join(["# API reference", opening, *entries.values()])


def commands_page():
    """The Markdown of a page with each command's --help."""
    parts = [
        "# Commands",
        "Every flag, as `--help` gives it. [Configuration](config.md) has the rules.",
    ]
    for name in COMMANDS:
        with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
            run([name, "--help"])
        parts += [f"## ntklab {name}", f"```text\n{printed.getvalue()}```"]
    return "\n\n".join(parts)


def notebook_page(path):
    """A notebook as Markdown, with the outputs that `make notebooks` has stored."""
    notebook, parts = jupytext.read(path), []
    if (outputs := stored_outputs(path, notebook)) is None:
        raise PluginError(f"the code of {path.name} has changed; run make notebooks")
    for cell in notebook.cells:
        if cell.cell_type == "code":
            parts += [f"```python\n{cell.source}\n```", *outputs.pop(0)]
        else:
            parts.append(cell.source)
    return "\n\n".join([*parts, f"[Download this notebook]({path.name}) to run it."])


def on_files(files, config):
    """Replace the files of docs/ by the manual's, each at its path in the repository."""

    def at(path):
        return File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, False)

    notebooks = sorted(ROOT.glob("notebooks/*.py"))
    pages = {f"notebooks/{path.stem}.md": notebook_page(path) for path in notebooks}
    pages |= {API: api_page(), "docs/commands.md": commands_page()}
    return Files(
        [
            *(file for file in files if file.src_dir != config.docs_dir),  # the theme's
            *(at(path) for pattern in SOURCES for path in sorted(ROOT.glob(pattern))),
            *map(at, notebooks),
            *(File.generated(config, name, content=text) for name, text in pages.items()),
        ]
    )


def on_page_markdown(markdown, page, **keywords):
    """Link the list of notebooks to their pages, and the public names to their entries."""
    if boost := SEARCH_BOOSTS.get(page.file.src_uri):
        page.meta["search"] = {"boost": boost}
    if page.file.src_uri == "notebooks/README.md":
        return markdown.replace(".py)", ".md)")
    if page.file.src_uri == "docs/python.md":
        name = rf"`({'|'.join(PUBLIC)})\b[^`]*`"
        return re.sub(name, r"[\g<0>](api.md#ntklab.\1)", markdown)
    return markdown


def on_page_content(content, page, **keywords):
    """Turn equations into MathML, keep names whole, and refuse an incomplete API reference."""

    def mathml(match):
        latex = html.unescape(match[3]).replace("{aligned}", "{align*}")
        math = convert(latex, display="block" if match[2] == "[" else "inline")
        return match[1] + math

    for name in PUBLIC if page.file.src_uri == API else ():
        if f'id="ntklab.{name}"' not in content or not getattr(ntklab, name).__doc__:
            raise PluginError(f"ntklab.{name} has no entry in the API reference, or no docstring")
    content = re.sub(r"<code>(?=[^\s<]+</code>)", '<code class="word">', content)
    return re.sub(r'(class="arithmatex">)\\([(\[])(.*?)\\[)\]](?=</)', mathml, content, flags=re.S)


@event_priority(-100)  # after the search has written its index
def on_post_build(config):
    """Index each flag as one word, with the non-breaking hyphens that docs/site.js searches for."""
    path = Path(config.site_dir, "search", "search_index.json")
    index = json.loads(path.read_text("utf-8"))
    for entry in index["docs"]:
        entry["text"] = FLAG.sub(lambda flag: flag[0].replace("-", "\u2011"), entry["text"])
    path.write_text(json.dumps(index), "utf-8")
