from fedfreq_simulations.cli import main

main()
