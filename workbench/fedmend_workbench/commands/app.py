"""The `fedmend` command, assembled from the server's subcommands and the workbench's."""

from fedmend import terminal
from fedmend_server.commands import add_commands
from fedmend_workbench.commands import encoder
from fedmend_workbench.commands.demo import run_demo
from fedmend_workbench.commands.predict import convert_model, predict
from fedmend_workbench.commands.simulate import run_simulation

app = terminal.create_command_group(
    "Federated learning that spends expert review where labels are wrong.", version=True
)
add_commands(app)
app.command("demo")(run_demo)
app.command("simulate")(run_simulation)
app.command("predict")(predict)
app.command("convert")(convert_model)
app.add_typer(encoder.app, name="encoder")
