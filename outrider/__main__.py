from outrider.cluster.cli import main

main()
