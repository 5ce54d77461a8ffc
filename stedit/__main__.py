from stedit.cli import main

main()
