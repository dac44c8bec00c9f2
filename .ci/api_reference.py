"""Writes the API reference into a folder. It fails if pdoc warns or a public name is missing."""

import importlib
import shutil
import sys
import warnings
from enum import Enum
from pathlib import Path
from typing import Any

import pdoc
import pdoc.doc
import pdoc.render

from lightmeter import naming
from lightmeter.callbacks import options
from lightmeter.callbacks.monitor.listener import Listener
from lightmeter.metrics import snapshot
from lightmeter.metrics.engine.backlog import Form

PACKAGES = ("metrics", "metrics.cost", "callbacks", "loggers", "comparison")


class Exact:
    """Shows an option's type as an editor does, and not as widened for LightningCLI."""

    def __class_getitem__(cls, exact: Any) -> Any:
        return exact


def tidy(cls: pdoc.doc.Class) -> None:
    """Show a class's constructor even if it is inherited, and nothing that only we call."""
    shown = []
    for member in cls.members.values():
        is_own = member in cls.own_members
        if member.name == "__init__":
            is_shown = member.taken_from[0].startswith("lightmeter")
            is_shown &= not issubclass(cls.obj, tuple)  # These are results, made by the library.
        elif issubclass(cls.obj, Enum):
            is_shown = is_own
        elif hasattr(Listener, member.name) and cls.modulename == "lightmeter.callbacks":
            is_shown = False  # a hook
        elif member.kind == "function":  # An override without a docstring has nothing to add.
            is_shown = is_own and member.obj.__doc__
        else:
            is_shown = is_own and member.docstring
        shown += [member] if is_shown else []
    cls.own_members = sorted(shown, key=lambda member: member.name != "__init__")
    cls.members = {member.name: member for member in cls.own_members}
    cls.inherited_members = {}


def main(folder: Path) -> list[str]:
    """Write the pages, and return what is wrong with them."""
    naming.AnySpelling = options.Unparsed = Exact
    snapshot.Form = Form  # pdoc seeks a name that an alias quotes where the alias is used.
    modules = [importlib.import_module(f"lightmeter.{name}") for name in PACKAGES]
    for module in modules:  # pdoc reads a module's dictionary, which lacks the lazy names.
        vars(module).update({name: getattr(module, name) for name in module.__all__})
    pages = {module: folder / f"{module.__name__.replace('.', '/')}.html" for module in modules}
    shutil.rmtree(folder / "lightmeter", ignore_errors=True)
    pdoc.render.configure(docformat="google", show_source=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for module in modules:  # pdoc keeps these objects, and draws the pages from them.
            for member in pdoc.doc.Module.from_name(module.__name__).members.values():
                if isinstance(member, pdoc.doc.Class):
                    tidy(member)
        pdoc.pdoc(*(module.__name__ for module in modules), output_directory=folder)
    # pdoc's own are plain UserWarnings. Libraries that it inspects may warn of their deprecations.
    faults = [str(each.message) for each in caught if each.category is UserWarning]
    for module, page in pages.items():
        html = page.read_text("utf-8")
        missing = [name for name in module.__all__ if f'<section id="{name}">' not in html]
        faults += [f"{module.__name__}.{name} is missing from {page}." for name in missing]
    return faults


if __name__ == "__main__":
    sys.exit("\n".join(main(Path(sys.argv[1]))) or 0)
