from mtop.cli import main

main(prog_name="mtop")
