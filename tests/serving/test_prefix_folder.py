"""The folder behind `kvpack serve --prompt-cache`."""

import errno
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvpack.inference.prefix_folder import PrefixFolder


def put(folder, tokens, identity="model", size=1000, **options):
    folder.put(identity, tokens, lambda: [bytes(tokens), bytes(size)], **options)


def got(folder, tokens, identity="model", **options):
    """The tokens of the entry that serves these, as its payload has them."""
    entry, payload = folder.find(identity, tokens, **options), io.BytesIO()
    return list(payload.getvalue()[: entry.length]) if entry and folder.read(entry, payload) else None


def test_the_longest_common_prefix_of_the_same_identity_is_found_after_a_restart(tmp_path):
    for tokens in ([1, 2], [1, 2, 3, 4], [1, 2, 3], [1, 5]):
        put(PrefixFolder(tmp_path, 10**6), tokens)
    folder = PrefixFolder(tmp_path, 10**6)
    assert len(list(tmp_path.iterdir())) == 2
    assert folder.find("model", [1, 2, 3, 9]).shared == 3 and got(folder, [1, 2, 3, 9]) == [1, 2, 3, 4]
    assert got(folder, [7]) is got(folder, [1, 2], "other") is None


def test_a_whole_payload_serves_only_what_begins_with_all_of_it(tmp_path):
    folder = PrefixFolder(tmp_path, 10**6)
    for tokens in ([1, 2, 3, 4], [1, 2]):
        put(folder, tokens, whole=True)
    assert [got(folder, tokens, whole=True) for tokens in ([1], [1, 2, 3], [1, 2, 3, 4, 5])] == [
        None,
        [1, 2],
        [1, 2, 3, 4],
    ]


def test_the_least_used_goes_first_and_other_files_stay(tmp_path):
    folder = PrefixFolder(tmp_path, 3500)
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    for token in (1, 2, 3):
        put(folder, [token])
    assert got(folder, [1])
    put(folder, [4])
    put(folder, [5], size=4000)
    assert [token for token in range(1, 6) if got(folder, [token])] == [1, 3, 4]
    assert len(list(tmp_path.iterdir())) == 4


def test_any_damage_is_a_miss_and_is_mended_by_the_next_save(tmp_path):
    folder = PrefixFolder(tmp_path, 10**6)
    put(folder, [1, 2, 3], size=10)
    [path] = tmp_path.iterdir()
    good = path.read_bytes()
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            path.write_bytes(bad)
            assert got(folder, [1, 2, 3]) is None
            put(folder, [1, 2, 3], size=10)
            assert got(folder, [1, 2, 3]) == [1, 2, 3]


def test_a_full_disk_and_a_killed_writer_leave_nothing(tmp_path):
    def pieces():
        yield b"begun"
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / f"{'0' * 32}-{'1' * 32}.partial").write_bytes(b"half")
    PrefixFolder(tmp_path, 10**6).put("model", [1], pieces)
    assert not list(tmp_path.iterdir())


def test_two_servers_never_get_a_wrong_payload(tmp_path):
    def serve(seed):
        folder, chance, hits = PrefixFolder(tmp_path, 5000), random.Random(seed), 0
        for _ in range(150):
            put(folder, tokens := [chance.randrange(9)] * chance.randrange(1, 4))
            found = got(folder, tokens)
            assert found is None or set(found) == set(tokens)
            hits += found is not None
        return hits

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(serve, (0, 1)))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 5000


def test_the_folder_is_private_or_refused(tmp_path):
    (path := tmp_path / "prompts").mkdir(0o755)
    put(PrefixFolder(path, 10**6), [1])
    assert [each.stat().st_mode & 0o777 for each in (path, *path.iterdir())] == [0o700, 0o600]
    tmp_path.chmod(0o755)
    with pytest.raises(ValueError, match="other users"):
        PrefixFolder(tmp_path, 10**6)
    with pytest.raises(ValueError, match="Name a new folder"):
        PrefixFolder(next(path.iterdir()), 10**6)
