import pytest

from kimijax.swarm import Search


class Doubles(Search):
    kind: str = "doubles"

    def tasks(self):
        return [{"prompt": "Go", "answer": "done"}]

    def tools(self):
        async def double(x: int) -> int:
            if x < 0:
                raise OSError("the disk is gone")
            return 2 * x

        return [double]


@pytest.fixture
def documents(tmp_path):
    folder = tmp_path / "documents"
    (folder / "people").mkdir(parents=True)
    (folder / "people" / "ada.md").write_bytes("Ada keeps the lighthouse.\r\n".encode("utf-8-sig"))
    (folder / "long.txt").write_text("Nothing here. " * 200 + "The café closes at six.", "utf-16")
    (folder / "notes.jsonl").write_text('{"text": "Tides turn."}\n\n{"text": "北京是中国的首都"}\n')
    (folder / "prices.csv").write_text("item;price\nrope;4\n")
    (folder / "photo.png").write_bytes(b"\x89PNG\0\0\0\x01")
    return folder
