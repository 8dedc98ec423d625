"""Listening where a dead server did."""

import sys

from vnpu.wire import sockets


def test_a_waiting_client_never_finds_the_socket_missing_or_closed_to_it(tmp_path):
    path, modes = tmp_path / sockets.SLICE_SOCKET, set()
    sockets.listen(path, 0o666).close()
    sys.setprofile(lambda *_: modes.add(path.exists() and path.stat().st_mode & 0o777))
    try:
        listener = sockets.listen(path, 0o666)
    finally:
        sys.setprofile(None)
    with listener, sockets.connect(path, 1):
        assert (modes, list(tmp_path.iterdir())) == ({0o666}, [path])
