"""Commands that tell of the others."""

import click

from vnpu.cli.index import unknown_command

# Bash cuts its words at ':' too, which would take a URI or a PCI address apart. So the line is cut again here.
_BASH = """
_vnpu() {
    local line=${COMP_LINE:0:COMP_POINT} words kind value begun
    read -ra words <<< "$line"
    [[ $line != *' ' ]] || words+=('')
    begun=${words[-1]##*=}
    [[ $COMP_WORDBREAKS == *:* ]] || begun=
    COMPREPLY=()
    while IFS=, read -r kind value; do
        case $kind in
            plain) printf -v value %q "${value#"${begun%"${begun##*:}"}"}"; COMPREPLY+=("$value") ;;
            dir) compopt -o dirnames ;;
            file) compopt -o default ;;
        esac
    done < <(env COMP_WORDS="${words[*]}" COMP_CWORD=$((${#words[@]} - 1)) _VNPU_COMPLETE=bash_complete "$1")
}
complete -F _vnpu vnpu
"""


@click.command("help")
@click.argument("topic", required=False)
@click.pass_context
def show_help(context: click.Context, topic: str | None) -> None:
    """List the commands, or explain one.

    vnpu help slice-create
    """
    root = context.find_root()
    assert isinstance(root.command, click.Group)
    if topic is None:
        click.echo(root.get_help())
    elif command := root.command.get_command(root, topic):
        click.echo(click.Context(command, root, topic).get_help())
    else:
        raise unknown_command(topic)


@click.command("manual")
@click.option("--markdown", is_flag=True, help="Print Markdown instead.")
@click.pass_context
def print_manual(context: click.Context, markdown: bool) -> None:
    """Print the man page, which is made from the commands themselves.

    vnpu manual | man -l -
    vnpu manual > /usr/local/share/man/man1/vnpu.1
    """
    from vnpu.cli import manual

    click.echo((manual.markdown if markdown else manual.man_page)(context.find_root()), nl=False)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script with which a shell completes commands, options and names.

    vnpu completion bash > /etc/bash_completion.d/vnpu
    vnpu completion fish > ~/.config/fish/completions/vnpu.fish
    """
    from click.shell_completion import FishComplete, ZshComplete

    kind = {"zsh": ZshComplete, "fish": FishComplete}.get(shell)
    click.echo((kind(context.find_root().command, {}, "vnpu", "_VNPU_COMPLETE").source() if kind else _BASH).strip())
