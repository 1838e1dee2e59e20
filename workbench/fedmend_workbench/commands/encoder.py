"""`fedmend encoder`: pin a pretrained model for a study file."""

from typing import Annotated

import tomli_w
import typer

from fedmend import terminal
from fedmend.study.encoder_spec import Modality
lazy from fedmend.models.encoders.loading import pin_encoder

app = terminal.create_command_group("Pretrained models that turn images or text into features.")


@app.command("pin")
def print_encoder_table(
    name: Annotated[str, typer.Argument(help="A Hugging Face repository, or a directory.")],
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit. Default: the main branch.")
    ] = None,
    modality: Annotated[
        Modality | None, typer.Option(help="The tower of an image-text model. Default: image.")
    ] = None,
    is_fine_tuned: Annotated[
        bool, typer.Option("--fine-tune", help="Print it as [model.encoder], to train its weights.")
    ] = False,
) -> None:
    """Print the [data.encoder] table. Append it to a study file with >> study.toml."""
    table = pin_encoder(name, revision, modality).model_dump(exclude_none=True)
    print("\n" + tomli_w.dumps({"model" if is_fine_tuned else "data": {"encoder": table}}), end="")
