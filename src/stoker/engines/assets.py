"""Put a release's files on this node. Where they are there already, this is a few stat calls."""

from pathlib import Path

from stoker.engines import environments, weights
from stoker.engines.hub import Repo
from stoker.engines.site import Assets
from stoker.spec.errors import BadInput, SetupError
from stoker.spec.progress import Progress
from stoker.spec.release import Release
from stoker.spec.settings import Settings
from stoker.spec.values import expand

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_TENSORS = ("adapter_model.safetensors", "adapter_model.bin")


def materialize(release: Release, settings: Settings, progress: Progress) -> Assets:
    if release.recipe.source is None:
        return Assets()
    return Assets(environment_of(release, settings, progress), _weights(release, progress))


def environment_of(release: Release, settings: Settings, progress: Progress) -> Path:
    if release.python is None:
        if not Path(release.engine, "bin", release.kind).exists():
            raise SetupError(
                f"The environment {release.engine} has no bin/{release.kind} on this node."
            )
        return Path(release.engine)
    name = environments.identity(release.engine, release.python, release.packages)
    folder = environments.root(settings) / name
    if (folder / "bin/python").exists():
        environments.claim(folder, settings)
    else:
        from stoker.engines.build import build

        build(release.engine, release.python, release.packages, settings, progress)
    return folder


def _weights(release: Release, progress: Progress) -> Path:
    source = str(expand(release.recipe.source))
    if weights.is_folder(source):
        return weights.folder_of(source)
    assert release.commit
    repo = Repo(source, release.recipe.env)
    folder = repo.snapshot(release.commit)
    if not all((folder / name).exists() for name in release.files):
        repo.download(repo.look_up(release.commit, (), progress), release.files, progress)
    return folder


def fetch_adapter(source: str, release: Release, progress: Progress) -> Path:
    """The folder of an adapter that is given as a folder, a Hub id, or `ID@REVISION`."""
    source = str(expand(source))
    name, _, revision = source.partition("@")
    if weights.is_folder(name) or Path(source).is_dir():
        folder = weights.folder_of(source, "adapters")
    else:
        repo = Repo(name, release.recipe.env)
        listing = repo.look_up(revision or "main", [_ADAPTER_CONFIG], progress)
        repo.download(listing, [n for n in _ADAPTER_TENSORS if n in listing.files][:1], progress)
        folder = listing.folder
    for names in ((_ADAPTER_CONFIG,), _ADAPTER_TENSORS):
        if not any((folder / name).is_file() for name in names):
            raise BadInput(
                f"{source} is not a LoRA adapter: it has no {names[0]}.", param="adapters"
            )
    return folder
