from lowmem_ui.cli import main

main()
