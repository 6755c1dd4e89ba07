"""A completion for bash. It needs nothing of the bash-completion package."""

from collections.abc import Iterator
from shlex import quote

from .usage import Argument, Command

# A table's entry lists the words that may come next. "/" stands for any path.
TEMPLATE = r"""# Made from the options of @name@.
_@name@() {
  local -A options=(@options@
  ) values=(@values@
  ) operands=(@operands@
  )
  local command=@name@ option='' word words current=$2

  # bash makes three words of --option=value.
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    if [[ $option ]]; then
      [[ $word == = ]] || option=''
    elif [[ ${values["$command $word"]+known} ]]; then
      option=$word
    elif [[ ${options["$command $word"]+known} ]]; then
      command+=" $word"
    fi
  done

  if [[ $option ]]; then
    words=${values["$command $option"]}
  elif [[ $current == -* || ! ${operands[$command]} ]]; then
    words=${options[$command]}
  else
    words=${operands[$command]}
  fi

  COMPREPLY=()
  if [[ $words == / ]]; then
    compopt -o default
  else
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
  fi
}
complete -F _@name@ @name@
"""


def words_of(argument: Argument) -> list[str]:
    return argument.choices or (["/"] if argument.is_path else [])


def rows(command: Command) -> Iterator[tuple[str, str, list[str]]]:
    key = " ".join(command.words)
    yield "options", key, [name for option in command.options for name in option.names]
    for option in command.options:
        if option.value:
            yield from (("values", f"{key} {name}", words_of(option)) for name in option.names)
    operands = [child.name for child in command.commands]
    yield "operands", key, operands or next(filter(None, map(words_of, command.positionals)), [])


def completion(program: Command) -> str:
    tables = {"options": "", "values": "", "operands": ""}
    for command in program.walk():
        for table, key, words in rows(command):
            tables[table] += f"\n    [{quote(key)}]={quote(' '.join(words))}"
    script = TEMPLATE.replace("@name@", program.name)
    for table, content in tables.items():
        script = script.replace(f"@{table}@", content)
    return script
