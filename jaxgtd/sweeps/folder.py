"""A result folder on disk: its record, its pieces and its locks."""

import io
import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from jaxgtd.errors import InputError
from jaxgtd.sweeps.blocks import Job, Piece

FORMAT_VERSION = 1
RESULT = "result.nc"
_AGAIN = "Use another folder, or --fresh to start this one again."


class DamagedPiece(Exception):
    pass


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and give it the name `path` once it is safely written."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise InputError(
            f"{folder}: cannot be written: {cause}. Mend that and run the same command: what was "
            "saved is kept."
        ) from None


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self._pieces, self._locks = path, path / "pieces", path / ".locks"
        self._record = path / "record.json"

    @contextmanager
    def claimed(self, shard: tuple[int, int] | None) -> Iterator[FileLock]:
        """Hold the folder as its one writer, or as one shard. Yield a lock on its record.

        The system drops these locks when their process dies, so none is ever stale.
        """
        mine = "all" if shard is None else f"{shard[0]}-of-{shard[1]}"
        with writing(self.path), ExitStack() as held:
            self._locks.mkdir(parents=True, exist_ok=True)
            gate = FileLock(self._locks / "record")
            with gate:
                for name in {mine, *(path.name for path in self._locks.iterdir())} - {"record"}:
                    if name != mine and shard is not None and name.endswith(f"-of-{shard[1]}"):
                        continue
                    lock = FileLock(self._locks / name, blocking=False)
                    try:
                        lock.acquire()
                    except Timeout:
                        raise InputError(
                            f"{self.path}: another run is writing here. Wait for it to end."
                        ) from None
                    if name == mine:
                        held.callback(lock.release)
                    else:
                        lock.release()
            yield gate

    def record(self) -> dict[str, Any] | None:
        """Return what the folder says it holds, or None if it holds no sweep."""
        if not self._record.exists():
            if (self.path / RESULT).exists() or any(self._pieces.glob("*.npz")):
                raise InputError(f"{self.path}: it holds results but no record.json. {_AGAIN}")
            return None
        try:
            record = json.loads(self._record.read_bytes())
            newer = record["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._record}: it is damaged. {_AGAIN}") from None
        if newer:
            raise InputError(f"{self.path}: a newer jaxgtd wrote it. Upgrade jaxgtd.")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        self._pieces.mkdir(exist_ok=True)
        with replacing(self._record) as partial:
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1))

    def refuse(self, difference: str) -> InputError:
        return InputError(f"{self.path} holds a different sweep: {difference}. {_AGAIN}")

    def note_outputs(self, paths: list[Path]) -> None:
        """Remember files made from the result, so that starting again removes them."""
        self._pieces.mkdir(exist_ok=True)
        with (self._pieces / "outputs.txt").open("a", encoding="utf-8") as file:
            file.writelines(f"{path.name}\n" for path in paths)

    def clear(self) -> None:
        """Remove what jaxgtd wrote, and nothing else. The record goes last."""
        outputs = self._pieces / "outputs.txt"
        names = outputs.read_text("utf-8").splitlines() if outputs.exists() else []
        pieces = [*self._pieces.glob("[0-9]*-*-*-*.npz"), *self._pieces.glob(".*.partial"), outputs]
        for path in (
            *(self.path / Path(name).name for name in (RESULT, *names)),
            *pieces,
            self._record,
        ):
            path.unlink(missing_ok=True)

    def free_bytes(self) -> int:
        return shutil.disk_usage(
            next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
        ).free

    def _piece_path(self, job: Job) -> Path:
        return self._pieces / f"{job.name}.npz"

    def save(self, job: Job, piece: Piece) -> None:
        steps = sorted(piece.readings)
        arrays: dict[str, Any] = {
            "header": [FORMAT_VERSION, piece.step, len(piece.carry)],
            "name": job.name,
            "checkpoints": np.array(steps, np.int64),
            "diverged_at": piece.diverged_at,
        }
        arrays |= {f"carry/{index}": leaf for index, leaf in enumerate(piece.carry)}
        for name in piece.readings[steps[0]] if steps else ():
            arrays[f"metric/{name}"] = np.stack([piece.readings[step][name] for step in steps])
        for half, leaves in piece.halves.items():
            arrays |= {f"half/{half}/{index}": leaf for index, leaf in enumerate(leaves)}
        arrays = {"members": len(arrays), **arrays}
        with replacing(self._piece_path(job)) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    def load(self, job: Job) -> Piece | None:
        """Return a block's piece, or None if it has none. Every array's checksum is verified."""
        path = self._piece_path(job)
        if not path.exists():
            return None
        content = io.BytesIO(path.read_bytes())
        try:
            with zipfile.ZipFile(content) as archive:
                # Reading a member to its end is what checks it.
                arrays = {
                    name.removesuffix(".npy"): np.load(
                        io.BytesIO(archive.read(name)), allow_pickle=False
                    )
                    for name in archive.namelist()
                }
            _, step, leaves = arrays["header"].tolist()
            if arrays["name"] != job.name or arrays["members"] != len(arrays) - 1:
                raise ValueError
            piece = Piece(
                step, [arrays[f"carry/{i}"] for i in range(leaves)], arrays["diverged_at"]
            )
            metrics = {
                k.removeprefix("metric/"): v for k, v in arrays.items() if k.startswith("metric/")
            }
            for index, checkpoint in enumerate(arrays["checkpoints"].tolist()):
                piece.readings[checkpoint] = {
                    name: values[index] for name, values in metrics.items()
                }
            for key, leaf in arrays.items():
                if key.startswith("half/"):
                    piece.halves.setdefault(int(key.split("/")[1]), []).append(leaf)
        except Exception:  # a flipped bit can raise nearly anything from zipfile or NumPy
            raise DamagedPiece(f"{path} is damaged, so its runs are computed again.") from None
        return piece
