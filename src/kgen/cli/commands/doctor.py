import typer


def command() -> None:
    """Say which compilers, GPUs and extras are here, and how to get the others."""
    from kgen.doctor import findings

    found = list(findings())
    for finding in found:
        mark = "ok" if finding.found else "MISSING" if finding.needed else "absent"
        print(f"{mark:<8}{finding.subject:<14}{finding.detail}")
        if not finding.found:
            print(f"{'':<22}It {finding.use}." + (f" Hint: {finding.hint}" if finding.hint else ""))
    raise typer.Exit(int(any(finding.needed and not finding.found for finding in found)))
