from support.triton_mode import INSTALLED

collect_ignore_glob = [] if INSTALLED else ["test_*.py"]
