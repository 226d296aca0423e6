from kernel_curriculum.worker.runtime.device import get_visible_gpus


def test_get_visible_gpus_preserves_cuda_visible_devices_entries(monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert get_visible_gpus().gpus == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,-1,2")
    assert get_visible_gpus().gpus == ["5", "3"]
