import shutil
import zipfile

import pytest

from tools import gpu_host


def write_wheel(folder, version):
    info = f"peer-{version}.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"peer-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("peer/__init__.py", f"VERSION = {version}\n")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: peer\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_host, "BUNDLE", tmp_path / "gpu")
    (tmp_path / "gpu" / "store").mkdir(parents=True)
    write_wheel(tmp_path / "gpu" / "wheels", 1)
    return tmp_path / "gpu"


def test_the_same_wheels_keep_their_paths_and_times_and_new_ones_replace_them(bundle, capfd):
    def installed():
        code = "import os, peer; print(peer.VERSION, peer.__file__, os.stat(peer.__file__).st_mtime_ns)"
        assert gpu_host.main("python", "-c", code) == 0
        return capfd.readouterr().out.split()

    first = installed()
    assert installed() == first
    shutil.rmtree(bundle.with_name("site"))  # as on a new host that was given the old one's compile caches
    assert installed() == first
    shutil.rmtree(bundle / "wheels")
    write_wheel(bundle / "wheels", 2)
    assert (first[0], installed()[0]) == ("1", "2")


def test_files_run_in_several_processes_and_a_failure_is_reported(bundle, tmp_path, capfd):
    test = "import os, pytest\n@pytest.mark.gpu\ndef test(): pytest.fail(os.environ['PYTEST_XDIST_WORKER'] + ' ran')\n"
    for name in "a", "b":
        (tmp_path / f"test_{name}.py").write_text(test)
    assert gpu_host.main("test", "-n", "2", "--tb=line", str(tmp_path)) == 1
    printed = capfd.readouterr().out
    assert "gw0 ran" in printed and "gw1 ran" in printed


def test_without_a_bundle_it_says_how_to_make_one(bundle):
    shutil.rmtree(bundle)
    with pytest.raises(SystemExit, match="make bundle"):
        gpu_host.main("test")
