"""The C for an entry point's steps, in order."""

from __future__ import annotations

from collections.abc import Mapping

from buildtool.compiler.backends.c_text import c_index, size_name
from buildtool.compiler.backends.foreign import call_text
from buildtool.compiler.ir.graph import Count, When
from buildtool.compiler.ir.program import Assert, Bind, Enter, EntryPoint, Invoke, Launch, Program


def step_lines(program: Program, entry: EntryPoint, places: Mapping[str, str], on_cpu: bool, debug: bool) -> list[str]:
    """`places` gives each buffer's address. A failed check returns 1 + its number."""
    failures = {flag.buffer: number for number, flag in enumerate(program.flags, 1)}
    if debug:
        hooked = {
            each.name: f"bt_the_debugger.place({at}, {places[each.name]})" for at, each in enumerate(entry.buffers)
        }
        places = {**places, **hooked}
    lines = [f"int64_t {size_name(symbol)} = 0;" for symbol in entry.limits]
    flags_inside: list[dict[str, None] | None] = []  # for each open region, or None where sizes decide it
    launched = 0

    def emit(*statements: str) -> None:
        lines.extend("    " * len(flags_inside) + statement for statement in statements)

    def read(name: str, buffer: str) -> str:
        return f"if ((status = bt_read(frame, &{name}, {places[buffer]}, sizeof {name}))) return status;"

    for step in entry.steps:
        if isinstance(step, Launch):
            launch = _launch(program, entry, step, launched, places, on_cpu)
            emit(*_reported(launch, launched, on_cpu) if debug else [launch])
            launched += 1
            for flags in (each for each in flags_inside if each is not None):
                flags.update(dict.fromkeys(name for name in step.arguments if name in failures))
        elif isinstance(step, Bind):
            size = size_name(step.symbol)
            outside = f"{size} < {step.symbol.low} || {size} > {c_index(step.limit)}"
            emit(read(size, step.buffer), f"if ({outside}) return {failures[step.flag]};")
            emit(*[f"bt_the_debugger.bound({list(entry.limits).index(step.symbol)}, {size});"] * debug)
        elif isinstance(step, Assert):
            emit(f"if ({c_index(step.margin)} < 0) return {failures[step.flag]};")
        elif isinstance(step, Invoke):
            emit(f"if ({call_text(entry, step, places)}) return {failures[step.flag]};")
        elif isinstance(step, Enter):
            emit("for (;;) {")
            flags_inside.append({})
            emit("uint8_t taken;", read("taken", step.buffer), "if (!taken) break;")
        elif isinstance(step, Count | When):
            if isinstance(step, Count):
                turn = size_name(step.turn)
                emit(f"for ({turn} = 0; {turn} < {c_index(step.turns)}; {turn}++) {{")
                emit(*[f"    bt_the_debugger.bound({list(entry.limits).index(step.turn)}, {turn});"] * debug)
            else:
                emit(f"if ({c_index(step.holds)}) {{")
            flags_inside.append(None)
        elif flags_inside[-1] is None:
            emit(*["if ((status = bt_poll(frame))) return status;"] * (step.repeats and on_cpu))
            flags_inside.pop()
            emit("}")
        else:
            if step.repeats and flags_inside[-1]:  # after a failed check the condition might never turn false
                emit("int32_t failed;")
                for name in flags_inside[-1]:
                    emit(read("failed", name), f"if (failed) return {failures[name]};")
            emit("if ((status = bt_poll(frame))) return status;" if step.repeats else "break;")
            flags_inside.pop()
            emit("}")
    return lines


def _reported(launch: str, number: int, on_cpu: bool) -> list[str]:
    wait = [] if on_cpu else ["if ((status = bt_read(frame, &(char){0}, frame->arena, 1))) return status;"]
    return [f"bt_the_debugger.launching({number});", launch, *wait, f"bt_the_debugger.launched({number});"]


def _launch(
    program: Program, entry: EntryPoint, launch: Launch, at: int, places: Mapping[str, str], on_cpu: bool
) -> str:
    name, kernel = program.kernel_names[launch.kernel], launch.kernel
    pairs = zip(kernel.parameters, launch.arguments, strict=True)
    fields = [f".{parameter.name} = {places[buffer]}" for parameter, buffer in pairs]
    fields += [f".{size_name(symbol)} = {size_name(symbol)}" for symbol in kernel.sizes]
    call = f"(status = launch_{name}(frame, {at}, point, &({name}_arguments){{{', '.join(fields)}}}))"
    touches_caller = any(entry.buffer[buffer].role in ("input", "output") for buffer in launch.arguments)
    return f"if ({call if on_cpu or touches_caller else f'!frame->patching && {call}'}) return status;"
