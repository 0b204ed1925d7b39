"""What `help()` and an editor show of the public names."""

import inspect
import pydoc
import re

import pytest

import pipeline as wp
from tests.support.processes import ROOT, python

STAGES = [name for name in wp.__all__ if hasattr(getattr(wp, name), "kind")]
CONTEXT_MEMBERS = ["buffer", "drop", "observe", "state"]
IN_A_STAGE = """
class mine(wp.Stage):
    def run(self, items, context: wp.StageContext):
        """


def help_of(value):
    return pydoc.render_doc(value, renderer=pydoc.plaintext)


def test_importing_the_package_imports_no_torch():
    assert python("-c", "import sys, pipeline; print('torch' in sys.modules)") == "False\n"


def test_dir_and_a_star_import_give_just_the_public_names():
    names = {}
    exec("from pipeline import *", names)
    assert sorted(names.keys() - {"__builtins__"}) == dir(wp) == wp.__all__
    assert not hasattr(wp, "shufle")


def test_the_packages_help_begins_with_all_the_names_and_then_describes_each():
    text = help_of(wp)
    introduction = text.partition("PACKAGE CONTENTS")[0]
    for name in wp.__all__:
        assert re.search(rf"[:,] {name}\b", introduction), name
        assert inspect.getdoc(getattr(wp, name)).splitlines()[0] in text, name


@pytest.mark.parametrize("name", wp.__all__)
def test_help_has_the_signature_and_the_whole_docstring(name):
    value = getattr(wp, name)
    text = help_of(value)
    assert all(line in text for line in inspect.getdoc(value).splitlines())
    if name not in ("BrokenSample", "PipelineError"):
        parameters = inspect.signature(value).parameters
        assert not {"args", "kwargs"} & parameters.keys()
        heading = text.partition(inspect.getdoc(value).splitlines()[0])[0]
        assert f"{name}(" in heading and all(parameter in heading for parameter in parameters)


@pytest.mark.parametrize("name", STAGES)
def test_help_shows_no_method_of_a_built_in_stage(name):
    assert "(self" not in help_of(getattr(wp, name))


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    """Returns jedi's view of a program, with the cursor at its end."""
    jedi = pytest.importorskip("jedi")
    project, environment = jedi.Project(ROOT), jedi.InterpreterEnvironment()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jedi.settings, "cache_directory", str(tmp_path_factory.mktemp("jedi")))
        yield lambda code: jedi.Script(
            f"import pipeline as wp\n{code}", project=project, environment=environment
        )


def offered(script):
    """Returns the completions by name. An editor cannot tell that submodules are private."""
    found = {completion.name: completion for completion in script.complete()}
    return {name: own for name, own in found.items() if name[0] != "_" and own.type != "module"}


def test_an_editor_offers_every_public_name_with_its_docstring(editor):
    completions = offered(editor("wp."))
    assert sorted(completions) == wp.__all__
    for name, completion in completions.items():
        assert completion.docstring(raw=True) == inspect.getdoc(getattr(wp, name)), name


def test_an_editor_knows_every_argument(editor):
    for name in sorted(set(wp.__all__) - {"BrokenSample", "PipelineError"}):
        (signature,) = editor(f"wp.{name}(").get_signatures()
        shown = [parameter.name for parameter in signature.params]
        for at, parameter in enumerate(inspect.signature(getattr(wp, name)).parameters.values()):
            if parameter.kind is not parameter.VAR_KEYWORD:  # jedi shows where those keywords go
                assert shown[at] == parameter.name, name


def test_an_editor_offers_just_what_a_stage_may_use_of_its_context(editor):
    assert sorted(offered(editor(f"{IN_A_STAGE}context."))) == CONTEXT_MEMBERS
    assert {"append", "pop"} <= offered(editor(f"{IN_A_STAGE}context.buffer('held').")).keys()
    assert "setdefault" in offered(editor(f"{IN_A_STAGE}context.state."))


def test_a_stage_gets_a_context_of_that_type_with_nothing_more():
    class reveals(wp.Stage):
        def run(self, items, context):
            yield context

    (context,) = reveals()(iter([]))
    assert isinstance(context, wp.StageContext)
    assert [name for name in dir(context) if name[0] != "_"] == CONTEXT_MEMBERS
