from dsv4_cute.cli import main

main()
