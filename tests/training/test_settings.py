import subprocess
import sys


def test_the_settings_can_be_listed_without_torch():
    program = "import sys, inkstream.training.settings; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
