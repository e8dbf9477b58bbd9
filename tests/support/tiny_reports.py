"""The smallest experiment and study that leave reports to show."""

import manifold
from tests.support.tiny_models import save_tiny_model, tiny_engine, tiny_model


def add_reports(store, folder, *, title, settings, prompts):
    """The experiment has that title and those TOML settings. The study is named "Hi"."""
    (folder / "trial.toml").write_text(
        f'title = "{title}"\n{settings}\nitems = ['
        '{ source = "Red.", prompt = "It is", target = "red" },'
        '{ source = "Blue.", prompt = "It is", target = "blue" }]\n[[sweep]]\nlayer = 1'
    )
    manifold.experiments.run(store, folder / "trial.toml", tiny_engine(tiny_model()))
    (folder / "hi.txt").write_text(prompts)
    model = save_tiny_model(folder / "m")
    manifold.geometry.run(store, folder / "hi.txt", model, name="Hi", max_tokens=0)
