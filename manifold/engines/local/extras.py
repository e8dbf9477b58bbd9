"""The packages that the base install leaves out."""

from importlib import import_module

from manifold.schemas.errors import Unavailable


def require(*packages: str) -> None:
    for package in packages:
        try:
            import_module(package)
        except ImportError as error:
            raise Unavailable(
                f"Running a model needs {package}, from the `torch` extra ({error}). In "
                "Manifold's clone, run: pip install '.[torch]'"
            ) from None
