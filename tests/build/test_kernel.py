import pytest

from neve import UnsupportedError
from neve.build import BuildError, Kernel
from tests.support.toolkit import SOURCE, run_python, write_script

pytestmark = pytest.mark.usefixtures("toolkit")


def test_variants_reach_the_source_as_constants(source, toolkit, capsys):
    source.write_text("#define VALUE (WIDTH * sizeof(TYPE) + FAST)\n" + SOURCE)
    kernel = Kernel("k", [source], variants={"width": [10, 100], "type": ["char", "long"], "fast": [True]})
    assert kernel.load(width=10, type="long", fast=True).value() == 81
    assert kernel.load(fast=1, type="char", width=100).value() == 101
    assert kernel.load(type="long", width=10, fast=True).value() == 81
    assert len(toolkit.calls) == 2
    assert "compiling k[width=10, type=long, fast=True] for sm_" in capsys.readouterr().err
    with pytest.raises(UnsupportedError, match=r"(?s)no variant k\[width=3\].*k\[width=100, type=long"):
        kernel.load(width=3)


def test_several_sources_include_folders_and_libraries(source, toolkit, tmp_path):
    (tmp_path / "other").mkdir()
    other = tmp_path / "other/kernel.cu"
    other.write_text(
        '#include <value.h>\nextern "C" double cbrt(double);\nint other(int x) { return cbrt(x) + VALUE; }'
    )
    source.write_text("int other(int);\n#define VALUE other(CUBE)\n" + SOURCE)
    assert (
        Kernel("k", [source, other], include_dirs=source.parent, flags=["-DCUBE=8"], libraries=["m"]).load().value()
        == 3
    )


def test_works_without_torch(source):
    assert run_python("import neve; print(neve.build.Kernel('k', sys.argv[1]).load().value())", source) == "1"


def test_a_failure_shows_the_compilers_message_and_the_command(source, toolkit, tmp_path):
    (source.parent / "value.h").write_text("#error the header is wrong\n")
    with pytest.raises(BuildError) as error:
        Kernel("k", source).load()
    for part in (
        "compiling k for sm_",
        "the header is wrong",
        f"{source.parent}/value.h",
        f"{toolkit.nvcc} ",
        "-gencode",
    ):
        assert part in str(error.value)
    assert not list((tmp_path / "cache").rglob("*.so"))


def test_a_killed_compiler_points_to_memory(source, toolkit):
    toolkit.before_compiling("exit 137")
    with pytest.raises(BuildError, match="lack of memory"):
        Kernel("k", source).load()


def test_a_missing_source_is_named(tmp_path):
    with pytest.raises(BuildError, match=r"cannot read .*absent\.cu"):
        Kernel("k", tmp_path / "absent.cu").load()


def test_max_jobs_is_obeyed(source, toolkit, monkeypatch):
    toolkit.before_compiling("mkdir running || exit 1; sleep 0.2; rmdir running")
    others = [source.with_name(f"{i}.cu") for i in range(2)]
    for other in others:
        other.touch()
    monkeypatch.setenv("MAX_JOBS", "many")
    with pytest.raises(ValueError, match="MAX_JOBS is 'many'"):
        Kernel("k", [source, *others]).load()
    monkeypatch.setenv("MAX_JOBS", "1")
    assert Kernel("k", [source, *others]).load().value() == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "../up"}, "name must be"),
        ({"sources": []}, "sources is empty"),
        ({"sources": 'a"b.cu'}, "double quote"),
        ({"variants": {"width": []}}, "variants is empty"),
        ({"variants": {"width": "abc"}}, "needs a list of values"),
        ({"variants": [{"a b": 1}]}, "not a C identifier"),
        ({"variants": [{"width": "1; touch x"}]}, "one C token"),
        ({"flags": ["-DA=$(touch x)"]}, "would let a shell expand"),
        ({"flags": ["-DA=`touch x`"]}, "would let a shell expand"),
        ({"archs": "9.x"}, "not a GPU architecture"),
    ],
    ids=str,
)
def test_a_bad_description_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Kernel(**{"name": "k", "sources": "k.cu", **arguments})


def test_a_function_that_is_never_called_may_be_undefined(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(write_script(tmp_path / "hardened", 'exec g++ -Wl,-z,now "$@"')))
    source.write_text(source.read_text() + "void undefined(); void never_called() { undefined(); }")
    assert Kernel("k", source).load().value() == 1
    with pytest.raises(BuildError, match=r"(?s)cannot load .*undefined symbol"):
        Kernel("k", source, link_flags="-Wl,-z,now").load()
    with pytest.raises(BuildError, match=r"(?s)compiling .*undefined reference"):
        Kernel("k", source, link_flags="-Wl,-z,defs").load()
