"""Sphinx's settings, and the hooks that fit it to pages written for GitHub and JupyterLab."""

import ast
import posixpath
import re
from pathlib import Path

from docutils import nodes
from latex2mathml.converter import convert
from pygments.lexers.special import TextLexer
from sphinx.util.logging import getLogger
from sphinx.util.nodes import make_refnode

LOG = getLogger(__name__)
# The stub lists the package's names, so the package needn't be installed.
_STUB = (Path(__file__).parents[2] / "bias_lab/__init__.pyi").read_text("utf-8")
PUBLIC = ast.literal_eval(_STUB.partition("__all__ =")[2].strip())

project = html_title = "bias-lab"
extensions = ["myst_nb", "autoapi.extension", "sphinx.ext.napoleon"]
napoleon_use_ivar = True  # or an attribute is described twice
smartquotes = False  # they would turn --limit into a dash, and curl the quotes around a string

exclude_patterns = ["data/results/**/*.md"]  # the reports' tables are part of the replication page

myst_enable_extensions = ["dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 4
nb_execution_mode = "off"  # the Makefile runs the lessons, as it does for `make outputs`
nb_merge_streams = True

autoapi_dirs = ["bias_lab"]
autoapi_root = "api"
autoapi_add_toctree_entry = False
autoapi_options = ["members", "undoc-members", "imported-members", "show-inheritance", "show-module-summary"]
# AutoAPI misses constants set as `A, B = 0, 1`. check_reference reports those that are public.
suppress_warnings = ["autoapi.python_import_resolution"]
default_role = "literal"
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_theme_options = {"top_of_page_buttons": [], "light_css_variables": {"code-font-size": "0.75rem"}}
html_static_path = ["static"]
html_css_files = ["site.css"]
html_math_renderer = "mathml"
html_show_copyright = False
html_sourcelink_suffix = ""


def link_to_index_pages(app, docname, source):
    """A link to the README, or to a directory, goes to the index page that stands for it."""

    def relink(match):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(docname), match[1]))
        if target == "README.md":
            return f"]({match[1].removesuffix('README.md')}index.md"
        if (app.srcdir / target / "index.md").is_file():
            return f"]({posixpath.join(match[1], 'index.md')}"
        return match[0]

    source[0] = re.sub(r"\]\(([\w./-]+)(?=[#)])", relink, source[0])


def offer_download(app, pagename, template, context, doctree):
    if context.get("page_source_suffix") == ".ipynb":
        address = context["pathto"](f"_sources/{context['sourcename']}", resource=True)
        link = f'<p class="notebook"><a href="{address}" download>Download this notebook</a></p>'
        context["body"] = link + context["body"]


def write_mathml(translator, node):
    """Browsers draw MathML themselves, so a formula needs no script and no network."""
    block = isinstance(node, nodes.math_block)
    # latex2mathml puts no space around a function's name, and sets the limits of these beside them.
    tex = re.sub(r"\\(operatorname\*\{\w+\}|max|min)(?=_)", r"\g<0>\\limits", node.astext())
    mathml = convert(tex, display="block" if block else "inline")
    mathml = re.sub(r"<mi>(ln|log|exp)</mi>", r'<mo lspace="0.17em" rspace="0.17em">\1</mo>', mathml)
    for command in re.findall(r">(\\[a-zA-Z]+)<", mathml):
        LOG.warning("unknown command %s in the formula %s", command, node.astext(), location=node)
    translator.body.append(f'<span class="formula">{mathml}</span>' if block else mathml)
    raise nodes.SkipNode


def check_reference(app, env):
    listed = env.domains["py"].objects
    for package in (app.srcdir / "bias_lab").rglob("__init__.py"):
        name = ".".join(package.parent.relative_to(app.srcdir).parts)
        for member in env.autoapi_all_objects[name].all or []:
            if f"{name}.{member}" not in listed:
                LOG.warning("%s.%s is in __all__, but not in the API reference", name, member)


def skip_inner_modules(app, what, name, obj, skip, options):
    """A name is listed where users import it from: a package, or a module that `bias_lab` offers."""
    if what == "module":
        return name.removeprefix("bias_lab.") not in PUBLIC
    return False if what == "package" else None


def shorten_type(app, env, node, text):
    """A type that is named by its inner module gets its short name, and a link to where it is listed."""
    target = node["reftarget"]
    if node.get("refdomain") != "py" or not target.startswith(("bias_lab.", "collections.abc.")):
        return None
    parts = target.split(".")
    page, short = node.get("refdoc", env.docname), nodes.inline("", parts[-1])
    for name in (".".join([*parts[:2], parts[-1]]), f"{parts[0]}.{parts[-1]}"):
        if entry := env.domains["py"].objects.get(name):
            return make_refnode(app.builder, page, entry.docname, entry.node_id, short)
    return short


def escape_docstring(app, what, name, obj, options, lines):
    """Docstrings are Google-style plain text with `code`. This runs before Napoleon adds its own markup."""
    in_example = False
    for index, line in enumerate(lines):
        in_example = line.lstrip().startswith(">>>") or (in_example and bool(line.strip()))
        if not in_example and not re.match(r"\s+\*{1,2}\w+: ", line):  # Napoleon escapes *args itself
            escaped = re.sub(r"(`[^`]+`)|[*|]|(?<=\w)_\b", _escape_markup, line)
            lines[index] = re.sub(r"(`[^`]+`)(?=\w)", r"\1\\ ", escaped)


def _escape_markup(match):
    return match[1] or f"\\{match[0]}"


def setup(app):
    app.add_lexer("csv", TextLexer)
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
    app.connect("source-read", link_to_index_pages)
    app.connect("html-page-context", offer_download)
    app.connect("env-check-consistency", check_reference)
    app.connect("autoapi-skip-member", skip_inner_modules)
    app.connect("missing-reference", shorten_type)
    app.connect("autodoc-process-docstring", escape_docstring, priority=400)
