"""Convert a config of Trinity-RFT, verl or TRL into Rollbook's, and say what could not be carried over."""

from pathlib import Path

from rollbook.config import foreign_keys
from rollbook.config.convert import scripts, trinity, trl, verl
from rollbook.config.convert.conversion import Conversion
from rollbook.config.loader import read_settings, read_source
from rollbook.errors import ConfigError

_CONVERTERS = {"Trinity-RFT": trinity, "verl": verl, "TRL": trl}


def convert(path: Path) -> Conversion:
    """Convert a YAML or JSON config, a shell script that passes options, or a Python script. Nothing is executed."""
    if path.suffix.lower() == ".py":
        settings = scripts.python_settings(read_source(path), path)
    elif path.suffix.lower() in (".sh", ".bash", ".slurm", ".sbatch"):
        settings = scripts.shell_settings(read_source(path), path)
    else:
        settings = read_settings(path)
    if (system := foreign_keys.system_of(settings)) is None or "run_dir" in settings:
        raise ConfigError(f"{path} is not a config of Trinity-RFT, verl or TRL: it has none of their keys.")
    converter = _CONVERTERS[system]
    conversion = Conversion(system, settings, converter.DEFAULTS)
    if not converter.is_for_rl(conversion):
        raise ConfigError(f"{path} seems to be for SFT, DPO or generation. Only configs for online RL are converted.")
    try:
        converter.convert(conversion)
    except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise ConfigError(f"In {path}: {conversion.last_read} has a value that {system} would not accept.") from error
    conversion.finish(converter.NO_EFFECT_ON_RESULTS)
    return conversion
