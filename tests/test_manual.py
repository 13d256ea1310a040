import re
from pathlib import Path

import pytest
import tiny
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="the samples ask for the CPU, and other tests have chosen the GPU"
)
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_code_samples_run(page, tmp_path, monkeypatch):
    """A page's samples run in order, in one namespace, with a tiny model in the place of the real one."""
    monkeypatch.chdir(tmp_path)
    tiny.model().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny.tokenizer().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    namespace = {}
    for sample in samples(page):
        exec(sample, namespace)
    assert any(getattr(value, "__module__", "").startswith("trl_fused") for value in namespace.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
