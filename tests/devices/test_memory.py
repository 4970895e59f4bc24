import pytest
import torch

from handgrad.training.task import Task


def failing(error):
    def output(*args, **kwargs):
        raise error

    return output


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"),
    ],
)
def test_running_out_of_memory_is_one_line(handgrad, monkeypatch, error):
    monkeypatch.setattr(Task, "output", failing(error))
    outcome = handgrad("train", "model=mlp", "trainer=cpu")
    (line,) = outcome.err.splitlines()
    assert line.startswith("error: out of memory: lower data.batch_size")


def test_so_it_is_for_a_stored_run(handgrad, monkeypatch):
    error = torch.AcceleratorError("CUDA error: out of memory")
    monkeypatch.setattr("handgrad.storage.trained.load", failing(error))
    assert (
        handgrad("sample", "run", "--device", "gpu").err == "error: out of memory: use --device cpu"
    )


def test_another_fault_of_the_gpu_is_not_taken_for_that(handgrad, monkeypatch):
    error = torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    monkeypatch.setattr(Task, "output", failing(error))
    with pytest.raises(torch.AcceleratorError):
        handgrad("train", "model=mlp", "trainer=cpu")
