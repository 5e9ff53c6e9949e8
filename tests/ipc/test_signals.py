import signal

import pytest

from mpsampler.ipc.signals import StopSignals

HANG_UP = getattr(signal, "SIGHUP", None) or signal.SIGBREAK


def test_sigterm_interrupts_and_the_old_handler_returns():
    before = signal.getsignal(signal.SIGTERM)
    with StopSignals(), pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == before


def test_deferred_signal_waits_for_a_second(capfd):
    with StopSignals(defer="Saving.") as stop:
        signal.raise_signal(signal.SIGINT)
        assert "Saving." in capfd.readouterr().err
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        stop.ignore()
        signal.raise_signal(signal.SIGINT)
    assert stop.received == [signal.SIGINT, signal.SIGTERM]


@pytest.mark.parametrize(("handler", "count"), [(signal.SIG_DFL, 1), (signal.SIG_IGN, 0)])
def test_hang_up_counts_once_and_not_under_nohup(handler, count):
    before = signal.signal(HANG_UP, handler)
    try:
        with StopSignals(defer="") as stop:
            signal.raise_signal(HANG_UP)
            signal.raise_signal(HANG_UP)
    finally:
        signal.signal(HANG_UP, before)
    assert len(stop.received) == count
