"""What pickling does to tensors, and to an exception from a signal handler."""

import signal

import pytest
import torch
import torch._lazy.ts_backend

from mpsampler.ipc import pickling

TENSORS = {
    "plain": lambda: torch.arange(20_000.0),
    "strided": lambda: torch.arange(12).reshape(3, 4).T,
    "scalar": lambda: torch.tensor(True),
    "empty": lambda: torch.zeros(0),
    "bfloat16": lambda: torch.arange(3, dtype=torch.bfloat16),
    "negated": lambda: torch.tensor([1j, 2j]).conj().imag,
    "conjugated": lambda: torch.tensor([1j]).conj(),
    "with-grad": lambda: torch.ones(2, requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(torch.ones(2)),
}


def sent(params):
    return pickling.load(pickling.dump(params, fast_tensors=True))


@pytest.mark.parametrize("kind", TENSORS)
def test_a_tensor_arrives_whole_and_the_callers_is_as_it_was(kind):
    tensor = TENSORS[kind]()
    copy = sent({"w": tensor})["w"]
    assert (type(copy), copy.dtype) == (type(tensor), tensor.dtype)
    assert copy.requires_grad == tensor.requires_grad and torch.equal(copy, tensor)
    copy.detach().zero_()
    assert torch.equal(tensor, TENSORS[kind]()) and tensor.untyped_storage().resizable()


def test_tensors_on_another_device_arrive_on_the_cpu():
    torch._lazy.ts_backend.init()  # a device that needs no hardware
    params = {
        "plain": torch.ones(2, device="lazy"),
        "bfloat16": torch.ones(2, device="lazy", dtype=torch.bfloat16),
        "parameter": torch.nn.Parameter(torch.ones(2, device="lazy")),
    }
    for key, copy in sent(params).items():
        assert (copy.device.type, copy.dtype, copy.tolist()) == ("cpu", params[key].dtype, [1, 1])
        assert params[key].device.type == "lazy"


class Signals:
    def __reduce__(self):
        signal.raise_signal(signal.SIGTERM)
        return int, ()


@pytest.mark.parametrize("kind", [TimeoutError, TypeError, ValueError])
def test_a_signal_handlers_exception_is_not_taken_for_pickles(kind):
    error = kind("mine")

    def handler(*_):
        raise error

    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(kind) as caught:
            pickling.dump([Signals()])
    finally:
        signal.signal(signal.SIGTERM, before)
    assert caught.value is error
