from neve.build.commands import Commands, build, verify

if __name__ == "__main__":
    Commands(commands=[build, verify])(prog_name="python -m neve.build")
